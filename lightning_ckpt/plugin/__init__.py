"""The code that needs Lightning. It turns Lightning's calls into requests for the engine."""

from lightning_ckpt.plugin.released_pickles import register_modules_that_are_gone

register_modules_that_are_gone()
