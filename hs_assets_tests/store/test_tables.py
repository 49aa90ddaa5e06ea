import io
import threading

import pyarrow as pa
import pyarrow.parquet as pq

from hs_assets.store.tables import open_parquet


def test_no_other_thread_reads_the_stream():
    """One of Arrow's that still held it would abort about one process in seventy, as Python exits."""
    threads = set()

    class Stream(io.BytesIO):
        def read(self, *arguments):
            threads.add(threading.get_ident())
            return super().read(*arguments)

    table = pa.table({"numbers": range(50_000)})
    pq.write_table(table, stream := Stream())
    assert pa.Table.from_batches(open_parquet(stream).iter_batches(use_threads=False)) == table
    assert threads == {threading.get_ident()}
