//! `Lanes` on AVX-512: its BF16 instructions or, for `BYTES`, its VNNI ones.

use std::arch::x86_64::*;
use std::mem::transmute;

use half::bf16;

use super::pairs::{Lanes, Pair};

/// Exists only on a processor that has the instructions, which is what makes the calls below safe.
#[derive(Clone, Copy)]
pub struct Avx512<const BYTES: bool>(());

impl<const BYTES: bool> Avx512<BYTES> {
    pub fn detect() -> Option<Self> {
        let dot = if BYTES { is_x86_feature_detected!("avx512vnni") } else { is_x86_feature_detected!("avx512bf16") };
        (dot && is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl")).then_some(Self(()))
    }
}

/// The lanes that lie within `values`. Masked loads and stores do not touch the others.
#[inline(always)]
fn mask<T>(values: &[T]) -> __mmask16 {
    ((1u32 << values.len().min(16)) - 1) as __mmask16
}

impl<const BYTES: bool> Lanes for Avx512<BYTES> {
    type Vector = __m512i;

    #[inline(always)]
    fn enter(self, work: impl FnOnce()) {
        #[target_feature(enable = "avx512bf16,avx512bw,avx512vl")]
        fn with_bf16(work: impl FnOnce()) {
            work();
        }
        #[target_feature(enable = "avx512vnni,avx512bw,avx512vl")]
        fn with_vnni(work: impl FnOnce()) {
            work();
        }
        unsafe { if BYTES { with_vnni(work) } else { with_bf16(work) } }
    }

    #[inline(always)]
    fn load(self, from: &[Pair]) -> __m512i {
        unsafe { _mm512_maskz_loadu_epi32(mask(from), from.as_ptr().cast()) }
    }

    #[inline(always)]
    fn store(self, to: &mut [Pair], vector: __m512i) {
        unsafe { _mm512_mask_storeu_epi32(to.as_mut_ptr().cast(), mask(to), vector) }
    }

    #[inline(always)]
    fn pair_up(self, first: &[bf16], second: &[bf16]) -> __m512i {
        unsafe {
            let first = _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask(first), first.as_ptr().cast()));
            let second = _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask(second), second.as_ptr().cast()));
            _mm512_or_si512(first, _mm512_slli_epi32::<16>(second))
        }
    }

    #[inline(always)]
    fn splat(self, pair: Pair) -> __m512i {
        unsafe { _mm512_set1_epi32(bytemuck::cast(pair)) }
    }

    #[inline(always)]
    fn zip(self, a: __m512i, b: __m512i) -> [__m512i; 2] {
        unsafe {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [_mm512_permutex2var_epi32(a, low, b), _mm512_permutex2var_epi32(a, high, b)]
        }
    }

    #[inline(always)]
    fn add(self, a: __m512i, b: __m512i) -> __m512i {
        if BYTES {
            return unsafe { _mm512_add_epi32(a, b) };
        }
        unsafe { _mm512_castps_si512(_mm512_add_ps(_mm512_castsi512_ps(a), _mm512_castsi512_ps(b))) }
    }

    #[inline(always)]
    fn dot(self, sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
        if BYTES {
            return unsafe { _mm512_dpbusd_epi32(sums, _mm512_xor_si512(b, _mm512_set1_epi8(i8::MIN)), a) };
        }
        unsafe {
            let (a, b) = (transmute::<__m512i, __m512bh>(a), transmute::<__m512i, __m512bh>(b));
            _mm512_castps_si512(_mm512_dpbf16_ps(_mm512_castsi512_ps(sums), a, b))
        }
    }
}
