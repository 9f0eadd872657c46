"""The unattended device service."""
