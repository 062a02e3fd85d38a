"""The robots that come with Surefoot, written with public names alone."""
