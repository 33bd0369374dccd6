from tests.support.tasks.decoders import base_model, decoder, experiment  # noqa: F401
