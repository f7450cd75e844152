from contextlib import closing

import psutil

from inferq_worker.intake.process import IntakeProcess
from inferq_worker.intake.profile import Profile, Rules


def test_the_process_has_no_torch_and_is_replaced_when_it_dies(tiny_folder):
    with closing(IntakeProcess(tiny_folder)) as intake:
        profile = Profile(model="tiny", vocab_size=320, context=100, eos_token_ids=[])
        intake.configure(profile, Rules(1000))
        before = intake.prepare("1-0", b'{"prompt": "hi"}')
        child = psutil.Process(intake._process.pid)
        assert not any("libtorch" in mapping.path for mapping in child.memory_maps())
        child.kill()
        assert intake.prepare("1-0", b'{"prompt": "hi"}') == before
        assert before.record
