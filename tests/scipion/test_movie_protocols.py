import mrcfile
import numpy as np
import pytest
import sandbox
from pwem.protocols import ProtImportMovies
from sandbox import launch_new
from tomo.protocols import ProtImportTsMovies

from emrestore_plugin import protocols

pytestmark = pytest.mark.long
ANGLES = (0, 3, -3, 6)
GAIN = np.random.default_rng(0).normal(1, 0.1, (48, 64)).astype(np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Movies whose level tells their tilt, and whose even frames are brighter on the left."""
    folder, blocks = tmp_path_factory.mktemp("movies"), []
    for rank, angle in enumerate(ANGLES):
        frames = np.full((4, 48, 64), 100.0 + angle, np.float32)
        frames[0::2] += np.where(np.arange(64) < 32, 10, -10)
        mrcfile.write(folder / f"TS_{rank}.mrcs", frames / GAIN)
        blocks.append(
            f"[ZValue = {rank}]\nTiltAngle = {angle}\nMagnification = 10000\nExposureDose = 3\n"
            f"PixelSpacing = 2\nSubFramePath = X:\\TS_{rank}.mrcs\n"
            f"DateTime = 30-Nov-15  15:2{rank}:38\n"
        )
    top = "PixelSpacing = 2\nVoltage = 300\n\n[T =     Tilt axis angle = 85.3, binning = 1]\n"
    (folder / "TS.mdoc").write_text("\n".join([top, *blocks]))
    mrcfile.write(folder / "gain.mrc", GAIN[::-1].copy())
    return folder


def test_movies_give_three_sets_and_continue_mends_a_failure(project, folder):
    files = {"filesPath": str(folder), "filesPattern": "TS_[01].mrcs"}
    movies = launch_new(
        project, ProtImportMovies, samplingRate=2, gainFile=str(folder / "gain.mrc"), **files
    )
    content = (folder / "TS_1.mrcs").read_bytes()
    (folder / "TS_1.mrcs").write_bytes(content[:2000])
    try:
        run = launch_new(
            project, protocols.ProtEmrestoreMovieHalves, movies=(movies, "outputMovies"), bin=2
        )
    finally:
        (folder / "TS_1.mrcs").write_bytes(content)
    assert (run.odd_micrographs.getSize(), run.failed_movies.getSize()) == (1, 1)
    assert "rotation and flip 6" in run.summary()[1]
    run = sandbox.launch(project, run)
    for output, left in (
        (run.micrographs, 20),
        (run.even_micrographs, 40),
        (run.odd_micrographs, 0),
    ):
        assert (output.getSamplingRate(), output.getDim()) == (4, (32, 24, 1))
        assert output.isStreamClosed()
        assert [item.getMicName() for item in output] == ["TS_0.mrcs", "TS_1.mrcs"]
        image = mrcfile.read(output[2].getFileName()).squeeze() / 4
        assert image[:, 4:12].mean() == pytest.approx(412 + left, abs=1)


def test_tilt_series_get_their_halves_without_the_excluded_views(project, folder):
    files = {"filesPath": str(folder), "filesPattern": "*.mdoc"}
    movies = launch_new(project, ProtImportTsMovies, gainFile=str(folder / "gain.mrc"), **files)
    series = movies.outputTiltSeriesM.getFirstItem()
    series.enableAppend()
    view = series.getItem("_tiltAngle", 3).clone()
    view.setEnabled(False)
    series.update(view)
    series.write()
    movies.outputTiltSeriesM.close()
    kind = protocols.ProtEmrestoreTiltMovieHalves
    run = launch_new(project, kind, movies=(movies, "outputTiltSeriesM"))
    assert run.tilt_series.hasOddEven()
    series = run.tilt_series.getFirstItem()
    views = [(v.getIndex(), v.getTiltAngle(), v.getAcquisitionOrder()) for v in series]
    assert views == [(1, -3, 3), (2, 0, 1), (3, 6, 4)]
    assert [view["dose"] for view in run.records()["TS"].figures["views"]] == [7.5, 1.5, 10.5]
    assert (series.getAcquisition().getTiltAxisAngle(), series.getDim()) == (85.3, (64, 48, 3))
    even, odd = map(mrcfile.read, (series.getEvenFileName(), series.getOddFileName()))
    assert np.allclose(odd.mean((1, 2)), [388, 400, 424], atol=0.5)
    assert np.allclose((even - odd)[:, :, 8:24].mean(), 40, atol=2)
