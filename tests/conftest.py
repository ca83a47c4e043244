import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=["native", "portable"])
def either_kernel(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setenv("WEIGHTCAST_KERNEL", "portable")
