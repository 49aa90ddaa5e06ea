"""Reads vLLM's acceptance counters from the `/metrics` of every replica."""

import socket
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.parse import urlsplit

import requests
from prometheus_client.parser import text_string_to_metric_families

from hs_assets.engines.vllm.live_swap import VERSION_HEADER
from hs_assets.recipe.urls import host_of, resolve_url
from hs_assets.registry.production import Counts
from hs_assets.store.fingerprints import fingerprint
from hs_assets.utils.errors import UserError

STEPS = "vllm:spec_decode_num_drafts_total"
STARTED = "vllm:spec_decode_num_drafts_created"  # missing where vLLM runs several API servers
ACCEPTED = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
VERIFIED = "vllm:spec_decode_num_verified_tokens_per_pos_total"  # missing in vLLM 0.33
DRAFTED = "vllm:spec_decode_num_draft_tokens_total"
TIMEOUT_SECONDS = 10
MAX_BYTES = 32 << 20
THREADS = 32


@dataclass(frozen=True)
class Engine:
    """One vLLM engine's counters. A server has one for each data-parallel rank."""

    id: str  # the same from one reading to the next
    host: str
    counts: Counts  # since it started
    started: float | None
    version: str | None  # of its draft, if it says


def scrape(written_urls: list[str]) -> tuple[list[Engine], list[str]]:
    """Return the engines behind these URLs, and a sentence for each replica that could not be read."""
    urls = [resolve_url(written, "monitor.metrics_url") for written in written_urls]
    replicas = [(replica, host_of(url)) for url in urls for replica in _replica_urls(url)]
    with ThreadPoolExecutor(THREADS) as pool:
        futures = [pool.submit(_read_engines, *replica) for replica in replicas]
    engines: dict[str, Engine] = {}
    problems = []
    for (url, _), future in zip(replicas, futures, strict=True):
        try:
            engines |= {engine.id: engine for engine in future.result()}
        except UserError as error:
            problems.append(f"{host_of(url)} {error}")
    return list(engines.values()), problems


def _replica_urls(url: str) -> list[str]:
    """Return the URL for each address of its host, such as each pod of a headless Service."""
    parts = urlsplit(url)
    if parts.scheme == "https":  # a certificate is for the name
        return [url]
    try:
        found = socket.getaddrinfo(parts.hostname, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):  # the request will say so
        return [url]
    ipv4 = {str(address[0]) for family, *_, address in found if family == socket.AF_INET}
    hosts = ipv4 or {f"[{address[0]}]" for *_, address in found}  # a pod with both kinds is read once
    login = "".join(parts.netloc.rpartition("@")[:2])
    return [parts._replace(netloc=f"{login}{host}:{parts.port or 80}").geturl() for host in sorted(hosts)]


def _read_engines(url: str, host_header: str) -> list[Engine]:
    """Return the engines at one address. An error's message continues a sentence that names the address."""
    text, version = _download(url, host_header)
    engines = []
    try:
        for labels, samples in _samples_by_engine(text).items():
            if samples[STEPS] and samples[ACCEPTED]:
                started = samples[STARTED][0] if samples[STARTED] else None
                # Its start tells an engine from the others behind a load balancer, and from itself before a restart.
                identity = fingerprint(labels, started or host_of(url))
                engines.append(Engine(identity, host_of(url), _counts(samples), started, version))
    except (ValueError, OverflowError):
        raise UserError("sent counters that cannot be read.") from None
    if not engines:
        raise UserError("has no counters of speculative decoding. Is it the /metrics of a vLLM with a draft?")
    return engines


def _samples_by_engine(text: str) -> dict[str, dict[str, list[float]]]:
    """Return, by an engine's labels and then by a counter's name, its values in the order of their positions."""
    lines = "\n".join(line for line in text.splitlines() if line.startswith("vllm:spec_decode_"))
    samples = [sample for family in text_string_to_metric_families(lines) for sample in family.samples]
    engines: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for sample in sorted(samples, key=lambda sample: int(sample.labels.get("position", 0))):
        labels = sorted(label for label in sample.labels.items() if label[0] != "position")
        engines[str(labels)][sample.name].append(sample.value)
    return engines


def _counts(samples: dict[str, list[float]]) -> Counts:
    steps = int(samples[STEPS][0])
    accepted = list(map(int, samples[ACCEPTED]))
    verified = list(map(int, samples[VERIFIED]))
    if not verified:
        # Spread the drafted tokens evenly after the first. That is exact for drafts of the full length. Otherwise it
        # expects a little too few accepted tokens, and so reports no false drop.
        drafted = int(samples[DRAFTED][0]) if samples[DRAFTED] else steps * len(accepted)
        later = len(accepted) - 1
        verified = [steps, *((drafted - steps) // later for _ in range(later))]
    return Counts(steps=steps, verified=verified, accepted=accepted)


def _download(url: str, host_header: str) -> tuple[str, str | None]:
    """Return a page of metrics, and the draft's version if the reply names it."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    body = bytearray()
    try:
        with requests.Session() as session:
            session.trust_env = False  # a proxy for the internet does not reach the replicas
            with session.get(url, headers={"Host": host_header}, timeout=TIMEOUT_SECONDS, stream=True) as reply:
                if reply.status_code != requests.codes.ok:
                    raise UserError(f"answered with status {reply.status_code}.")
                for block in reply.iter_content(1 << 16):
                    body += block
                    if len(body) > MAX_BYTES or time.monotonic() > deadline:
                        raise UserError(f"sent over {MAX_BYTES >> 20} MiB, or took over {TIMEOUT_SECONDS} seconds.")
    except (OSError, ValueError) as error:  # requests wraps only some of these, and their text holds the URL
        raise UserError(f"cannot be reached ({type(error).__name__}).") from None
    return body.decode(errors="replace"), reply.headers.get(VERSION_HEADER)
