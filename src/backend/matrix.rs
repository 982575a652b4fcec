//! Device memory: views of it as matrices, and the arena that hands them out.

use std::any::Any;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;

/// Every matrix from an arena starts on this many bytes.
pub const ALIGNMENT: usize = 256;

/// One allocation of a backend. Dropping `_owner` frees it.
pub struct Memory {
    pub(super) address: u64,
    pub(super) on_host: bool,
    pub(super) _owner: Box<dyn Any + Send + Sync>,
}

/// A dense row-major view of device memory. Clones share their values, and keep the memory alive.
pub struct Matrix<T> {
    memory: Option<Arc<Memory>>,
    offset: usize,
    rows: usize,
    cols: usize,
    /// Whether `Backend::pack` has reordered the values.
    pub(super) packed: bool,
    element: PhantomData<T>,
}

impl<T> Clone for Matrix<T> {
    fn clone(&self) -> Self {
        Self { memory: self.memory.clone(), ..*self }
    }
}

impl<T: Pod> Matrix<T> {
    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub fn shape(&self) -> (usize, usize) {
        (self.rows, self.cols)
    }

    pub fn count(&self) -> usize {
        self.rows * self.cols
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows, "rows {rows:?} of {}", self.rows);
        Self { offset: self.offset + rows.start * self.cols * size_of::<T>(), rows: rows.len(), ..self.clone() }
    }

    /// The `rows * cols` values from `start` on, in another shape.
    pub fn reshape(&self, start: usize, rows: usize, cols: usize) -> Self {
        assert!(start + rows * cols <= self.count(), "{rows}x{cols} from {start}");
        Self { offset: self.offset + start * size_of::<T>(), rows, cols, ..self.clone() }
    }

    /// The same rows as values of another size.
    pub(super) fn cast<U: Pod>(&self) -> Matrix<U> {
        let (memory, cols) = (self.memory.clone(), self.cols * size_of::<T>() / size_of::<U>());
        Matrix { memory, offset: self.offset, rows: self.rows, cols, packed: self.packed, element: PhantomData }
    }

    pub(super) fn as_bytes(&self) -> Matrix<u8> {
        self.reshape(0, 1, self.count()).cast()
    }

    /// Where the first value lies, on the host or on a card.
    pub(super) fn address(&self, on_host: bool) -> u64 {
        let memory = self.memory.as_ref().expect("a measured matrix has no memory");
        assert_eq!(memory.on_host, on_host, "the matrix belongs to another backend");
        memory.address + self.offset as u64
    }
}

/// Hands out matrices from one allocation, front to back. A clone hands out the same free space again.
///
/// Code that lays out memory runs twice: on an arena that only measures, and then on one of that size.
#[derive(Clone)]
pub struct Arena {
    memory: Option<Arc<Memory>>,
    used: usize,
    capacity: usize,
}

impl Arena {
    pub(super) fn new(memory: Memory, capacity: usize) -> Self {
        Self { memory: Some(Arc::new(memory)), used: 0, capacity }
    }

    /// The bytes that `lay_out` takes from an arena.
    pub fn measure<R>(lay_out: impl FnOnce(&mut Arena) -> R) -> usize {
        let mut arena = Self { memory: None, used: 0, capacity: usize::MAX };
        lay_out(&mut arena);
        arena.used
    }

    /// A matrix whose values are whatever was there before.
    pub fn take<T: Pod>(&mut self, rows: usize, cols: usize) -> Matrix<T> {
        let offset = self.used;
        self.used += (rows * cols * size_of::<T>()).next_multiple_of(ALIGNMENT);
        assert!(self.used <= self.capacity, "{rows}x{cols} more values than planned in {} bytes", self.capacity);
        Matrix { memory: self.memory.clone(), offset, rows, cols, packed: false, element: PhantomData }
    }

    pub fn free(&self) -> usize {
        self.capacity - self.used
    }
}
