//! Borrowed matrices, and the library's f32 product on them.

use std::cell::RefCell;
use std::ops::Range;

use super::numbers::{AHEAD, Number, convert, prefetch, runs};

/// Packed weights come in strips of this many rows: see `pairs`.
pub const STRIP: usize = 16;
/// Operands are widened this much depth at a time, so that the library's share of them stays in L2.
const DEPTH: usize = 384;
/// The library sums in another order for outputs of this many values or fewer, and for a single row or column. Padding
/// past that keeps each result independent of those around it.
const SMALL_OUTPUT: usize = 256;

/// Lines of values seen as the rows of a matrix or, `transposed`, as its columns.
#[derive(Clone, Copy)]
pub struct Dense<'a, T = f32> {
    pub values: &'a [T],
    pub lines: usize,
    pub length: usize,
    /// From the start of one line to that of the next.
    pub stride: usize,
    pub transposed: bool,
    pub packed: bool,
}

impl<'a, T> Dense<'a, T> {
    pub fn new(values: &'a [T], cols: usize) -> Self {
        Self { values, lines: values.len() / cols, length: cols, stride: cols, transposed: false, packed: false }
    }

    pub fn transposed(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    pub fn shape(&self) -> (usize, usize) {
        if self.transposed { (self.length, self.lines) } else { (self.lines, self.length) }
    }

    pub fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        let (lines, along) = if self.transposed { (cols, rows) } else { (rows, cols) };
        assert!(lines.end <= self.lines && along.end <= self.length, "{lines:?}, {along:?} of {:?}", self.shape());
        assert!(!self.packed || lines.start % STRIP == 0 && along.start % 2 == 0, "a cut through a strip");
        let start = lines.start * self.stride + along.start * if self.packed { STRIP } else { 1 };
        Self { values: &self.values[start..], lines: lines.len(), length: along.len(), ..self }
    }

    /// Empty past the last line.
    #[inline(always)]
    pub fn line(&self, index: usize) -> &'a [T] {
        if index < self.lines { &self.values[index * self.stride..][..self.length] } else { &[] }
    }

    pub fn prefetch(&self, lines: Range<usize>) {
        lines.for_each(|index| prefetch(self.line(index)));
    }
}

impl<T: Number> Dense<'_, T> {
    /// A copy in `room`, with rows of zeros added if it has fewer than `rows`.
    fn widened(self, rows: usize, room: &mut Vec<f32>) -> Dense<'_> {
        assert!(!self.packed);
        let rows = rows.max(self.shape().0);
        let (lines, length) = if self.transposed { (self.lines, rows) } else { (rows, self.length) };
        room.resize(room.len().max(lines * length), 0.0);
        for (index, to) in room[..lines * length].chunks_mut(length).enumerate() {
            prefetch(self.line(index + AHEAD));
            convert(to, self.line(index), T::widen);
            to[self.line(index).len()..].fill(0.0);
        }
        Dense { transposed: self.transposed, ..Dense::new(&room[..lines * length], length) }
    }

    /// `out += self · right` in f32, on this thread. A result does not depend on the other rows or columns.
    pub fn multiply_widened<U: Number>(self, right: Dense<U>, out: &mut [f32]) {
        thread_local!(static ROOM: RefCell<[Vec<f32>; 2]> = RefCell::default());
        let ((rows, depth), cols) = (self.shape(), right.shape().1);
        let width = cols.max(2);
        let height = rows.max(SMALL_OUTPUT / width + 1).max(2);
        let add_to = |out: &mut [f32]| {
            ROOM.with_borrow_mut(|[left_room, right_room]| {
                for depths in runs(depth, DEPTH) {
                    let left = self.part(0..rows, depths.clone()).widened(height, left_room);
                    let columns = right.part(depths, 0..cols).transposed().widened(width, right_room);
                    left.multiply_into(columns.transposed(), out);
                }
            })
        };
        if (height, width) == (rows, cols) {
            return add_to(out);
        }
        let mut padded = vec![0.0; height * width];
        padded.chunks_mut(width).zip(out.chunks(cols)).for_each(|(to, from)| to[..cols].copy_from_slice(from));
        add_to(&mut padded);
        out.chunks_mut(cols).zip(padded.chunks(width)).for_each(|(to, from)| to.copy_from_slice(&from[..cols]));
    }
}

impl Dense<'_> {
    /// `out += self · right`, on this thread.
    pub fn multiply_into(self, right: Dense, out: &mut [f32]) {
        let ((rows, depth), cols) = (self.shape(), right.shape().1);
        assert_eq!((right.shape().0, out.len()), (depth, rows * cols));
        let (a, b, c) = (self.values.as_ptr(), right.values.as_ptr(), out.as_mut_ptr());
        let [[a_down, a_across], [b_down, b_across]] =
            [self, right].map(|of| if of.transposed { [1, of.stride as isize] } else { [of.stride as isize, 1] });
        // SAFETY: `new` and `part` keep the shapes and strides within the slices.
        #[rustfmt::skip]
        unsafe {
            gemm::gemm(
                rows, cols, depth, c, 1, cols as isize, true, a, a_across, a_down, b, b_across, b_down,
                1.0, 1.0, false, false, false, gemm::Parallelism::None,
            )
        };
    }

    pub fn multiply(self, right: Dense) -> Vec<f32> {
        let mut out = vec![0.0; self.shape().0 * right.shape().1];
        self.multiply_into(right, &mut out);
        out
    }
}
