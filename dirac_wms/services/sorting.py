"""Which grid queue a job belongs in."""


class Sorter:
    pass
