from tests.datasets import Numbers


class Reading(Numbers):
    """Its samples are what a function of the dataset and the index returns."""

    def __init__(self, read=lambda _, index: index, length=40, **attributes):
        vars(self).update(attributes, read=read, length=length)

    def __getitem__(self, index):
        return self.read(self, index)
