from tests.support.llama import llama  # noqa: F401
