"""Kernels, in one package per type of device, imported when that device is first used."""
