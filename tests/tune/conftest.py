from fake_tuning import run  # noqa: F401
