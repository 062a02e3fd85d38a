"""Forwarders."""  # MOVED
