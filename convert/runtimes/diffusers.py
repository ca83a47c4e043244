"""diffusers as the runtime that was asked for. It loads a denoiser in its own layout, from a folder with a config."""

from weightcast.runtimes.libraries import Transformers


class DiffusersFolder(Transformers):
    """A pipeline also has components of transformers, so each component still gets the loader that suits it."""

    name = "diffusers"
    runs_denoisers = True

    def takes(self, model_type: str) -> bool:
        return False


RUNTIME = DiffusersFolder()
