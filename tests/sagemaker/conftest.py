from sagemaker_support import aws, runtime  # noqa: F401
