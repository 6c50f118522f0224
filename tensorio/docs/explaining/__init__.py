"""Every byte of a model under its name: `opened`, then `naming`, then `tiling`, shown by `hexview` or `viewer`."""
