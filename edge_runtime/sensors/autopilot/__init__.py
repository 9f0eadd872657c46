"""Reads position and attitude from the autopilot."""
