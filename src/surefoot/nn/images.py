from surefoot.nn.encoder import ImageChannels, is_image  # noqa: F401  # MOVED
