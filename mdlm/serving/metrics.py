"""The figures at /metrics, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from mdlm.serving.engine import Engine

_SECONDS = tuple(2.0**power for power in range(-6, 9))


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"mdlm_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"mdlm_{name}", meaning, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"mdlm_{name}_seconds", meaning, registry=registry, buckets=_SECONDS)

        self.requests = counter("requests", "Requests by status. 499 is a dropped one.", "status")
        self.usage = {
            "prompt_tokens": counter("prompt_tokens", "Prompt tokens of finished requests."),
            "completion_tokens": counter("completion_tokens", "Tokens that they generated."),
            "passes": counter("passes", "Forward passes that they needed."),
        }
        self.accepted = gauge("completions_accepted", "Completions that are running or waiting.")
        gauge("completions_running", "Completions in a batch.").set_function(lambda: engine.running)
        gauge("variants", "Compiled samplers and constraints.").set_function(
            lambda: engine.variants
        )
        self.first_text = seconds("first_text", "The time until a request's first output.")
        self.latency = seconds("request", "The time until its last.")
