import io
import random

from tensorboard.summary.writer.record_writer import RecordWriter

from undeterred.system.event_framing import framed


def test_messages_are_framed_as_tensorboard_frames_them():
    messages = [random.Random(size).randbytes(size) for size in (0, 1, 7, 255, 256, 5000)]
    file = io.BytesIO()
    for message in messages:
        RecordWriter(file).write(message)
    assert b"".join(map(framed, messages)) == file.getvalue()
