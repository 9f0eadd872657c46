"""Print each map's summary as it arrives: python subscriber.py HOST PORT"""

import json
import sys

from paho.mqtt import subscribe


def show(client, userdata, message):
    summary = json.loads(message.payload)
    print(summary["id"], summary["verdict"], summary["target"], summary["mean"], summary["unit"], flush=True)


subscribe.callback(show, "spadmap/v1/+/summary", qos=1, hostname=sys.argv[1], port=int(sys.argv[2]))
