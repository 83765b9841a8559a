"""What a scripted pilot does for a job that makes checkpoints."""

from tests.support.services import TRUE

SAVING = TRUE + 'CheckpointFiles = "state"; CheckpointExitCode = 85;'


def resume(world, claim, made_from="inputs", damaged=""):
    """The content of the checkpoint that the attempt starts from, or None."""
    if not (saved := world.wms.checkpoints.resume(claim, {"made_from": made_from, "damaged": damaged})):
        return None
    with world.wms.checkpoints.open(claim, saved["sha256"])[0] as file:
        return file.read()


def save(world, claim, data, serial=1, seconds=50.0):
    offer = {"serial": serial, "content": str(serial), "made_from": "inputs", "seconds": seconds}
    return world.upload(data, lambda upload: world.wms.checkpoints.keep(claim, offer, upload))
