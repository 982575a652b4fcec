//! What an unfinished stage needs to carry on, and its tensors in the checkpoint's file.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Header, Run};
use crate::model::tensors::{Named, Tensors};
use crate::model::{Adapter, Config};

const STATE_PREFIXES: [&str; 3] = ["values.", "means.", "squares."];
const BEST_PREFIX: &str = "best.";
const LOSSES: &str = "validation_losses";
const NEGATIVES: &str = "mined_negatives";

/// The adapter's values and AdamW's two moments. Batches and rates follow from the step and `steering`.
/// None of it depends on the number of ranks.
pub struct Checkpoint {
    pub position: Position,
    pub state: [Adapter; 3],
    pub steering: Steering,
}

/// Where in a run a checkpoint was made.
#[derive(Clone, Copy, PartialEq, Debug, Serialize, Deserialize)]
pub struct Position {
    /// Counts from 1.
    pub stage: usize,
    /// The steps done within it.
    pub step: usize,
    /// The bytes that a rank could use. They decide how a batch is split, and so the order of its sums.
    pub memory: usize,
}

/// What a stage has found out that decides its batches or its result. A checkpoint holds no tensor for a part that is empty.
#[derive(Clone, Default)]
pub struct Steering {
    /// `[validations, languages]`
    pub losses: Vec<f32>,
    pub best: Adapter,
    /// The places of its mined negatives. Their bits are stored as if they were f32.
    pub negatives: Vec<u32>,
}

impl Checkpoint {
    pub(super) fn tensors<'a>(&'a self, config: &'a Config) -> impl Iterator<Item = Named<'a>> {
        let Steering { losses, best, negatives } = &self.steering;
        let state = self.state.iter().zip(STATE_PREFIXES).flat_map(|(part, prefix)| part.tensors(config, prefix));
        let lists = [(LOSSES, &losses[..]), (NEGATIVES, bytemuck::cast_slice(negatives))].into_iter();
        let lists = lists.filter(|(_, list)| !list.is_empty()).map(|(name, list)| (name.into(), [list.len(), 1], list));
        state.chain(best.tensors(config, BEST_PREFIX)).chain(lists)
    }
}

impl Run {
    pub(super) fn checkpoint_file(&self) -> PathBuf {
        self.folder.join("checkpoint.safetensors")
    }

    fn open_checkpoint(&self) -> Result<Option<(Header, Tensors)>> {
        let path = self.checkpoint_file();
        path.is_file().then(|| Tensors::open(&path).and_then(|file| Ok((Header::of(&file)?, file)))).transpose()
    }

    pub(super) fn position(&self) -> Result<Option<Position>> {
        Ok(self.open_checkpoint()?.and_then(|(header, _)| header.position))
    }

    /// That of stage `number`, if it has one.
    pub fn checkpoint(&self, number: usize, config: &Config) -> Result<Option<Checkpoint>> {
        let Some((Header { rank, alpha, position, .. }, file)) = self.open_checkpoint()? else { return Ok(None) };
        let Some(position) = position.filter(|position| position.stage == number) else { return Ok(None) };
        let [values, means, squares] = STATE_PREFIXES.map(|prefix| Adapter::read(&file, config, prefix, rank, alpha));
        let has_best = file.by_name.keys().any(|name| name.starts_with(BEST_PREFIX));
        let bytes = |name| file.by_name.get(name).map_or(&[][..], |tensor| tensor.bytes());
        let steering = Steering {
            losses: bytemuck::pod_collect_to_vec(bytes(LOSSES)),
            negatives: bytemuck::pod_collect_to_vec(bytes(NEGATIVES)),
            best: if has_best { Adapter::read(&file, config, BEST_PREFIX, rank, alpha)? } else { Adapter::default() },
        };
        Ok(Some(Checkpoint { position, state: [values?, means?, squares?], steering }))
    }
}
