//! The operations, at the shapes that a model gives them.

use anyhow::Result;
use half::bf16;
use kern_train::backend::Direction::{Backward, Forward};
use kern_train::backend::{ActivationGradient, Attention, Epilogue, Loss, Norm, Parameters, Pool, Rope, Update, spans};
use kern_train::model::{Block, Config};

use super::{Bench, LORA};

impl Bench {
    pub fn layer(&self, config: &Config, lengths: &[usize]) -> Result<()> {
        let (device, tokens) = (&self.device, lengths.iter().sum());
        let (hidden, inner, query, key) = (config.hidden, config.inner, config.query_width(), config.key_width());
        let fanned = inner * config.activation.fan_in();
        let rows = |cols| self.random::<bf16>(tokens, cols);
        let (x, y, d_y, narrow) = (rows(hidden)?, rows(hidden)?, rows(hidden)?, rows(LORA)?);
        let (qkv, d_qkv, attended, d_attended) =
            (rows(query + 2 * key)?, rows(query + 2 * key)?, rows(query)?, rows(query)?);
        let (activated, gate_up, d_gate_up, wide) = (rows(inner)?, rows(fanned)?, rows(fanned)?, qkv.cols());
        let positions: Vec<u32> = lengths.iter().flat_map(|&length| 0..length as u32).collect();
        let rope = Rope {
            table: self.random(256, config.head)?,
            positions: self.upload(&positions, 1)?,
            columns: query + key,
        };

        let activate = Epilogue::Activate(config.activation, Some(&gate_up));
        let activate_backward = Epilogue::ActivateBackward(config.activation, &gate_up);
        let (residual, turning) = (rows(hidden)?, config.layers[0].rotary.then_some(&rope));
        let add = if config.block == Block::PostNorm { Epilogue::Add(&x) } else { Epilogue::AddCarrying(&x, &d_y) };
        let (name, turn) =
            turning.map_or(("qkv + LoRA", Epilogue::Store), |it| ("qkv + LoRA, RoPE", Epilogue::Rope(it)));
        self.product(name, Forward, &qkv, wide, &[hidden, LORA], turn)?;
        self.product("gate and up, activation", Forward, &activated, fanned, &[hidden], activate)?;
        // A parallel block joins its two branches, unless they are INT8.
        if config.block == Block::Parallel && !self.args.int8 {
            self.product("down + out, residual", Forward, &y, hidden, &[inner, query], add)?;
            self.product(
                "backward gate, up, qkv + LoRA",
                Backward,
                &y,
                hidden,
                &[fanned, wide, LORA],
                Epilogue::Store,
            )?;
        } else {
            self.product("down, residual", Forward, &y, hidden, &[inner], add)?;
            self.product("out, residual", Forward, &y, hidden, &[query], add)?;
            self.product("backward gate and up", Backward, &y, hidden, &[fanned], Epilogue::Store)?;
            self.product("backward qkv + LoRA", Backward, &y, hidden, &[wide, LORA], Epilogue::Store)?;
        }
        if self.args.int8 {
            self.product("backward down", Backward, &activated, inner, &[hidden], Epilogue::Store)?;
        } else {
            self.product("backward down, activation", Backward, &d_gate_up, inner, &[hidden], activate_backward)?;
        }
        self.product("backward out", Backward, &d_attended, query, &[hidden], Epilogue::Store)?;
        self.product("LoRA's a", Forward, &narrow, LORA, &[hidden], Epilogue::Scale(2.0))?;
        self.product("backward LoRA's b", Backward, &narrow, LORA, &[wide], Epilogue::Scale(2.0))?;
        for (name, left, right) in [("gradient of a", &narrow, &x), ("gradient of b", &qkv, &narrow)] {
            let (gradient, bytes) = (self.random(left.cols(), right.cols())?, 2 * (left.count() + right.count()));
            self.time(name, 2 * tokens * gradient.count(), bytes, || device.accumulate_outer(&gradient, left, right))?;
        }

        let (log_sums, deltas) = (&self.random(config.heads, tokens)?, self.random(config.heads, tokens)?);
        let spans = &self.upload(&spans(lengths.iter().copied()), 3)?;
        let causal = !config.is_encoder();
        let attention =
            Attention { qkv: &qkv, out: &attended, log_sums, spans, head: config.head, causal, window: None };
        let (flop, bytes) = (
            2 * query * lengths.iter().map(|n| n * (n + if causal { 1 } else { *n })).sum::<usize>(),
            2 * tokens * (wide + query),
        );
        self.time("attention", flop, bytes, || device.attend(&attention))?;
        let backward = || device.attend_backward(&attention, &d_qkv, &d_attended, &deltas, turning);
        self.time("backward attention", flop * 5 / 2, 2 * bytes, backward)?;

        let norm = Norm { weight: self.random(1, hidden)?, bias: None, epsilon: 1e-5, centred: config.centred_norm };
        let copy = self.args.int8.then(|| self.quantised(&y)).transpose()?;
        let (copy, copied) = (copy.as_ref(), usize::from(self.args.int8));
        self.time("norm", 0, (4 + copied) * x.count(), || device.normalise(&y, copy, &x, &norm))?;
        let backward = || device.normalise_backward(&y, copy, &d_y, &x, Some(&residual), &norm);
        self.time("backward norm", 0, (8 + copied) * x.count(), backward)?;
        // Only qwen3 has these two.
        let of_heads = Norm { weight: self.random(1, query + key)?, centred: false, ..norm.clone() };
        self.time("heads' norm, RoPE", 0, 4 * qkv.count(), || device.normalise_heads(&d_qkv, &qkv, &of_heads, &rope))?;
        let backward = || device.normalise_heads_backward(&d_qkv, &qkv, &of_heads, &rope);
        self.time("backward heads' norm", 0, 6 * tokens * (query + key), backward)?;
        if !self.args.int8 {
            return Ok(());
        }
        for x in [&attended, &activated] {
            let to = self.quantised(x)?;
            self.time(&format!("quantise {}", x.cols()), 0, 3 * x.count(), || device.quantise(&to, x))?;
        }
        let (to, activation) = (self.quantised(&d_gate_up)?, config.activation);
        let of =
            ActivationGradient { activation, input: &gate_up, d_output: &activated, d_input: &d_gate_up, keep: false };
        let bytes = 2 * activated.count() + 3 * gate_up.count();
        self.time("backward activation, quantise", 0, bytes, || device.quantise_gradient(&to, &of))
    }

    /// What comes before the first layer and after the last. An encoder pools all tokens, and a decoder one of each text.
    pub fn ends(&self, config: &Config, lengths: &[usize]) -> Result<()> {
        let (device, hidden, texts) = (&self.device, config.hidden, lengths.len());
        let mut bounds = vec![0];
        lengths.iter().for_each(|&length| bounds.push(bounds[bounds.len() - 1] + length as u32));
        let tokens = bounds[texts] as usize;
        let (table, x) = (self.random::<bf16>(config.vocabulary, hidden)?, self.random(tokens, hidden)?);
        let ids = self.upload(&Vec::from_iter((0..tokens).map(|n| (n * 7919 % config.vocabulary) as u32)), 1)?;
        self.time("embedding", 0, 4 * x.count(), || device.gather(&x, &table, &ids, false))?;
        let (picked, picks) = (self.random(texts, hidden)?, self.upload(&bounds[..texts], 1)?);
        self.time("backward picking", 0, 4 * picked.count(), || device.scatter(&x, &picked, &picks))?;

        let (x, starts) = if config.is_encoder() { (x, bounds) } else { (picked, (0..=texts as u32).collect()) };
        let (vectors, d_vectors) = (&self.random(texts, hidden)?, self.random(texts, hidden)?);
        let pool = Pool { vectors, scales: &self.random(texts, 1)?, starts: &self.upload(&starts, 1)? };
        let bytes = 2 * x.count() + 4 * vectors.count();
        self.time("pooling", 0, bytes, || device.pool(&pool, &x))?;
        self.time("backward pooling", 0, bytes + 4 * vectors.count(), || device.pool_backward(&pool, &x, &d_vectors))
    }

    /// Loading a weight, and searching. These multiply in f32, which the floor does not allow for.
    pub fn outside_steps(&self, config: &Config) -> Result<()> {
        let (device, rows, cols) = (&self.device, config.inner, config.hidden);
        let (merged, weight, turned) = (self.random(rows, cols)?, self.random(rows, cols)?, self.random(cols, rows)?);
        let (b, a, count) = (self.random(rows, LORA)?, self.random(LORA, cols)?, rows * cols);
        self.time("merge", 2 * LORA * count, 6 * count, || device.merge(&merged, &weight, &b, &a))?;
        self.time("transpose", 0, 4 * count, || device.transpose(&turned, &merged))?;
        let (queries, documents, scores) = (self.random(256, cols)?, self.random(4096, cols)?, self.random(256, 4096)?);
        let bytes = 4 * (queries.count() + documents.count() + scores.count());
        self.time("scores", 2 * cols * scores.count(), bytes, || device.similarities(&scores, &queries, &documents))
    }

    pub fn loss_and_optimiser(&self, config: &Config, batch: usize) -> Result<()> {
        let (hidden, words) = (config.hidden, (2 * batch).div_ceil(32));
        let loss = Loss {
            queries: self.random(batch, hidden)?,
            documents: self.random(2 * batch, hidden)?,
            targets: self.upload(&(0..batch as u32).collect::<Vec<_>>(), 1)?,
            log_counts: self.random(2 * batch, 1)?,
            excluded: self.upload(&vec![0; batch * words], words)?,
            temperature: 0.05,
            cuts: Vec::new(),
            of_rows: self.random(2, 3 * batch)?,
            losses: self.random(batch, 1)?,
            scores: self.random(batch.min(512), 2 * batch)?,
            d_queries: self.random(batch, hidden)?,
            d_documents: self.random(2 * batch, hidden)?,
        };
        self.time("loss and its gradient", 12 * batch * batch * hidden, 24 * batch * hidden, || {
            self.device.contrastive_loss(&loss)
        })?;

        let count = config.layers.len() * LORA * (hidden + config.query_width() + 2 * config.key_width());
        let [values, gradients, means] = [self.random(1, count)?, self.random(1, count)?, self.random(1, count)?];
        let (squares, live) = (self.upload(&vec![1.0; count], count)?, self.upload(&vec![1; count], count)?);
        let parameters = Parameters { values, rounded: self.random(1, count)?, gradients, means, squares, live };
        let update = Update { rate: 1e-4, weight_decay: 0.0, clip: 1.0, step: 1 };
        self.time("clipping and AdamW", 0, 35 * count, || self.device.adamw(&parameters, update, &self.fence))
    }
}
