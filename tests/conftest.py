import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from sgdjax._jax.compilation import clear_program_cache

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_traceback_in_locations_limit", 0)  # pytest's deep stack slows the lowering of every operation


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """A list that gains an entry each time XLA compiles. The cache on disk is off meanwhile."""
    events = []

    def record_event(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(event)

    def set_cache_enabled(flag):
        jax.config.update("jax_enable_compilation_cache", flag)
        compilation_cache.reset_cache()

    was_enabled = jax.config.jax_enable_compilation_cache
    set_cache_enabled(False)
    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)
    set_cache_enabled(was_enabled)


@pytest.fixture
def mock_gpu_backend(monkeypatch):
    """Selects the block sizes and loop unrolling of an accelerator backend."""
    clear_program_cache()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    yield
    clear_program_cache()
