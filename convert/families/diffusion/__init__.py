"""The denoisers of image and video models, and the checkpoints that hold one beside a VAE and text encoders.

A denoiser has two layouts: the original one, which its makers publish and ComfyUI loads, and that of diffusers. A lone
file has no config, so a family is a table of layers with their names in both layouts, which is fitted to the tensors.
`contents.py` is the way in. Ask `may_hold_denoiser` first, so that other models never import this package.
"""
