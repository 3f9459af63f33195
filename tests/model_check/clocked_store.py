"""An in-memory store whose modification times come from the model's clock, as a lifecycle rule needs."""

from contextlib import contextmanager, suppress

from tests.archive.simulation import Killed, MemoryStore, kill_at_mutation


class ClockedStore(MemoryStore):
    def __init__(self, clock):
        super().__init__({})
        self.get_time_ms = clock
        self.modified_times_ms = {}

    @contextmanager
    def inject_crash(self, mutation_index):
        """End the block before the write or deletion with that index."""
        previous, self.before_operation = self.before_operation, kill_at_mutation(mutation_index)
        with suppress(Killed):
            yield
        self.before_operation = previous

    def create(self, key, content):
        if is_new := super().create(key, content):
            self.modified_times_ms[key] = self.get_time_ms()
        return is_new

    def replace(self, key, content):
        super().replace(key, content)
        self.modified_times_ms[key] = self.get_time_ms()

    def _describe_object(self, key):
        return super()._describe_object(key)._replace(modified_ms=self.modified_times_ms[key])
