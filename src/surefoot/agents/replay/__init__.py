"""Replay buffers: plain, with each picture kept once, and with goals relabelled in hindsight."""
