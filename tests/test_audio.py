"""Fourier transforms, complex values, and the layers between samples and frames."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_gradients import check_gradients
from zoo import assert_same_bits, normal

import rnnstream as rs


def check(function, shape, atol=2e-6):
    x = normal(3, *shape)
    wanted = np.array([function(frame) for frame in x.astype(float)])
    for dtype, error in ("float32", atol), ("float64", 1e-13):
        assert_allclose(rs.from_function(function, shape, dtype=dtype).run(x).y, wanted, atol=error * abs(wanted).max())


def parts(z):
    return np.stack([z.real, z.imag])


@pytest.mark.parametrize("n", [1, 2, 7, 64, 97, 255, 256, 320, 400, 480, 512, 960, 1018, 4096])
def test_transforms_of_any_size(n):
    check(lambda x: parts(np.fft.rfft(x)), (n,))
    check(lambda x: np.fft.irfft(x[0] + 1j * x[1], n), (2, n // 2 + 1))
    check(lambda x: parts(np.fft.ifft(np.fft.fft(x[0] - x[1] * 1j, norm="ortho") ** 2, n + 6)), (2, n))


def test_transforms_along_an_axis_cut_or_padded():
    check(lambda x: abs(np.fft.rfft(x, 512, axis=1, norm="forward")), (3, 400, 2))
    check(lambda x: np.fft.irfft(np.fft.rfft(x, 320), 200), (2, 3, 400))


def test_complex_arithmetic():
    w = normal(5, 5) + 1j * normal(5, 5, seed=1)

    def function(x):
        z = x[0] * np.exp(1j * x[1]) + 2
        z = np.concatenate([(z @ w).conj() / z, x[2] / (z - 1j), -z[::-1]]).reshape(3, 5).T
        return parts(np.where(abs(z) > 1, z, x.T).sum(1) * np.angle(z[:, 0]))

    check(function, (3, 5), 2e-5)
    with pytest.raises(TypeError, match="a complex result"):
        rs.from_function(np.fft.rfft, (8,))
    with pytest.raises(TypeError, match=r"numpy.tanh on these complex values at .*test_audio"):
        rs.from_function(lambda x: np.tanh(x * 1j).real, (8,))


@pytest.mark.parametrize(("size", "hop"), [(12, 3), (10, 4), (5, 5), (3, 1)])
def test_frames_slide_and_overlap(size, hop, tmp_path):
    x, model = normal(20, hop), rs.Sequential(rs.SlidingWindow(size, hop=hop), rs.OverlapAdd(size, hop=hop))
    frames, total = rs.Framer(size, hop).push(x.ravel()), np.zeros(20 * hop + size)
    for index, frame in enumerate(frames):
        total[index * hop :][:size] += frame
    model.save(tmp_path / "m.safetensors")
    stream = rs.load(tmp_path / "m.safetensors").stream()
    assert_same_bits(model[0].run(x).y, frames)
    assert_allclose(np.ravel([stream.step(block) for block in x]), total[: x.size], atol=1e-5)
    assert (model.delay or 0) == size - hop


def test_gradients_pass_through_it_all():
    cell = rs.GRU.random(161, 161)

    def denoise(block):
        spectrum = np.fft.rfft(rs.SlidingWindow(320, hop=100)(block))
        return rs.OverlapAdd(320, hop=100)(np.fft.irfft(spectrum * cell(abs(spectrum) / 20)))

    check_gradients(rs.from_function(denoise, (100,)), normal(5, 2, 100))


@pytest.mark.once
@pytest.mark.parametrize("change", [0, 1e-4])
def test_a_convolution_that_is_a_fourier_transform_runs_as_one(change):
    torch = pytest.importorskip("torch")
    basis, conv = np.fft.rfft(np.diag(np.hanning(256))).T, torch.nn.Conv1d(1, 258, 256, 128)
    conv.weight.data = torch.tensor(np.concatenate([basis.real, basis.imag + change])[:, None]).float()
    model, x = rs.from_torch(conv, torch.zeros(1, 1, 512), time_axis=2), normal(2, 1, 1000)
    assert ("weight" in model.weights) == bool(change)
    assert_allclose(model.run(x).y, conv(torch.tensor(x)).detach(), atol=1e-4)


def test_silence_has_finite_gradients_and_real_terms_have_numpys_angle():
    def polar(x):
        return np.stack([abs(np.fft.rfft(x)), np.angle(np.fft.rfft(x))])

    check(polar, (8,))
    check(lambda x: polar(-x)[1, [0, -1]] + 1, (512,))
    (y, _), pullback = rs.from_function(polar, (512,)).vjp(np.zeros((2, 512)))
    assert not pullback(y + 1).x.any()
