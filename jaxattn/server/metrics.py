"""What /metrics reports. Nothing is counted for each token, only for each step or request."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from jaxattn.engine.engine import Engine

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_GAUGES = {
    "running": ("requests_running", "Choices that hold a slot."),
    "waiting": ("requests_waiting", "Choices that wait for a slot or for pages."),
    "pages": ("cache_pages", "Pages of the KV cache."),
    "free_pages": ("cache_free_pages", "Pages that no request holds."),
}


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"jaxattn_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"jaxattn_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        def gauge(field: str, name: str, meaning: str) -> None:
            made = Gauge(f"jaxattn_{name}", meaning, registry=registry)
            made.set_function(lambda: getattr(engine.stats, field))  # it only takes lengths

        for field, (name, meaning) in _GAUGES.items():
            gauge(field, name, meaning)
        self.responses = counter("http_responses", "Responses, by status.", "status")
        self.finished = counter("choices", "Choices that have ended, by reason.", "reason")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that were read.")
        self.cached_tokens = counter("cached_tokens", "Those of them that the prefix cache held.")
        self.new_tokens = counter("generated_tokens", "Tokens that the engine has made.")
        self.preemptions = counter("preemptions", "Times that a choice had to give up its pages.")
        self.drafted = counter("drafted_tokens", "Tokens that speculation has put to the model.")
        self.accepted = counter("accepted_tokens", "Those of them that each saved a step.")
        self.first_token = seconds("time_to_first_token", "From the queue's entry to a choice's first token.")
        self.duration = seconds("request_duration", "From the queue's entry to a request's end.")
        self.step = seconds("step", "A step of the engine, which is the time between tokens.")
