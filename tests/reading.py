"""Read data as a run does, up to its examples, with no tokenizer."""

from sftlib.cli.main import main
from sftlib.data.example import BadRow
from sftlib.data.formats.reader import readers_for
from sftlib.data.readers.sources import evaluation_sources
from sftlib.settings.data import DataSettings
from tests.processes import Outcome


def reader_of(data, split="train", offline=False, **flags):
    settings = DataSettings(data, val_split=split, on_bad_row="skip", **flags)
    return readers_for(evaluation_sources(settings, offline), settings)[0]


def examples(data, split="train", **flags):
    """Give the rows' examples. The first bad row is raised."""
    found = []
    for item in reader_of(data, split, **flags).read():
        if isinstance(item.example, BadRow):
            raise item.example
        found.append(item.example)
    return found


def run_here(capsys, arguments):
    """Run the command line in this process."""
    capsys.readouterr()
    status = main([str(argument) for argument in arguments])
    return Outcome([status], [], *capsys.readouterr())


def description(data, **flags):
    reader = reader_of(data, **flags)
    list(reader.read())
    return reader.format
