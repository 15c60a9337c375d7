"""The model families: each turns a config into a decoder written in engine ops."""
