"""Settings for every test."""

import os
import signal

from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    max_examples=50,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_configure(config):
    # A background job ignores these. Its children would too, but they do not inherit a handler.
    for number in signal.Signals:
        if number.name in ("SIGINT", "SIGHUP") and signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    # No test may see or change the user's own chats.
    os.environ["GGRT_DATA"] = str(config.rootpath / ".pytest_cache" / "data")
    # A developer's own defaults must not reach the commands, here or in a child process.
    os.environ["GGRT_CONFIG"] = ""
    for name in [name for name in os.environ if name.startswith("LLAMA_")]:
        del os.environ[name]
    # Compiled kernels are worth keeping between runs, but not among the user's own.
    if not os.environ.get("GGRT_CACHE"):
        os.environ["GGRT_CACHE"] = str(config.rootpath / ".pytest_cache" / "ggrt")


def pytest_make_parametrize_id(val, argname):
    # Workers must agree on the tests' names, and a file's bytes may hold the time, as gzip's do.
    return argname if isinstance(val, bytes) else None
