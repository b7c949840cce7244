"""The portable scalar functions, against float64 and published vectors."""

import numba
import numpy as np
import pytest

from isotoken.kernels.cpu import arithmetic


def applied(function, values):
    @numba.njit
    def loop(values):
        return np.array([function(value) for value in values])

    result = loop(values)
    assert result.dtype == np.float32
    return result


def test_exp_is_within_two_units_in_the_last_place():
    x = -np.random.default_rng(0).uniform(0, 80, 200_000).astype(np.float32)
    np.testing.assert_allclose(applied(arithmetic.exp, x), np.exp(x.astype(float)), rtol=2**-22)


def test_exp_is_exact_at_its_edges():
    x = np.array([0, -0.0, -81, -1e30, -np.inf, np.nan], np.float32)
    np.testing.assert_array_equal(applied(arithmetic.exp, x), [1, 1, 0, 0, 0, np.nan])


def test_log_is_within_two_units_in_the_last_place():
    rng = np.random.default_rng(0)
    x = np.exp(np.r_[rng.uniform(-80, 80, 100_000), rng.uniform(-1, 1, 100_000), 0]).astype("f")
    np.testing.assert_allclose(applied(arithmetic.log, x), np.log(x.astype(float)), rtol=2**-22)


def test_gumbel_noise_is_finite_for_extreme_words_and_resolves_the_winning_tail():
    tail = np.arange(4096, dtype=np.uint32)
    words = np.r_[tail, np.random.default_rng(0).integers(0, 2**32 - 2**24, 100_000)].astype("u4")
    expected = -np.log(-np.log1p(-(words + 0.5) / 2**32))
    np.testing.assert_allclose(applied(arithmetic.gumbel, words), expected, atol=4e-6)
    assert np.all(np.diff(applied(arithmetic.gumbel, tail)) < 0)
    assert np.all(applied(arithmetic.gumbel, ~tail) > -3)


@pytest.mark.parametrize(
    ("seed", "counter", "context", "words"),
    [  # Random123's known answers for Philox-4x32-10
        (0, 0, 0, (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        (2**64 - 1, 2**64 - 1, 2**64 - 1, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            0x299F31D0_A4093822,
            0x85A308D3_243F6A88,
            0x03707344_13198A2E,
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_philox_gives_the_known_answers(seed, counter, context, words):
    assert arithmetic.philox(np.uint64(seed), np.uint64(counter), np.uint64(context)) == words
