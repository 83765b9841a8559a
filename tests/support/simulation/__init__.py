import pytest

pytest.register_assert_rewrite(f"{__name__}.promises", f"{__name__}.story")
