from concurrent.futures import ThreadPoolExecutor

from hs_assets.store.artifacts import Writer


def race(artifact):
    """Six writers commit at once. Returns the manifest that each was given."""
    writers = [Writer(artifact) for _ in range(6)]
    for number, writer in enumerate(writers):
        writer.write("data", bytes([number]))
    with ThreadPoolExecutor(6) as pool:
        return list(pool.map(lambda n: writers[n].commit(number=n), range(6)))
