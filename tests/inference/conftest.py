from tests.helpers.trained_models import quadrant_images, quadrant_model, quadrant_run  # noqa: F401
