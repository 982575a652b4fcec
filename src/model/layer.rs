//! One transformer layer, forward and backward, for every family and backend.
//!
//! A post-norm layer is the pre-norm one with its skip connections taken from after the norms, not before.
//! In the last layer, all that follows attention may run on each text's pooled token alone.

use anyhow::Result;
use half::bf16;

use super::config::{Block, Config, LayerConfig};
use super::linear::{Applied, Linear, Operand, Sum};
use super::lora::Lora;
use super::workspace::{Gradients, Packing, Saved};
use crate::backend::{ActivationGradient, Attention, Backend, Direction, Epilogue, Matrix, Norm, Rope};

pub struct Layer {
    pub attention_norm: Norm,
    pub head_norm: Option<Norm>,
    /// In a parallel block, the same as `attention_norm`.
    pub mlp_norm: Norm,
    /// By `Fused`.
    pub linears: [Linear; 4],
}

/// A layer within one pass over packed texts.
pub struct LayerPass<'a> {
    pub device: &'a dyn Backend,
    pub config: &'a Config,
    pub kind: LayerConfig,
    pub layer: &'a Layer,
    pub loras: Option<&'a [Option<Lora>; 4]>,
    pub packing: &'a Packing,
    pub rope: Option<&'a Rope>,
    pub saved: &'a Saved,
}

impl LayerPass<'_> {
    pub fn forward(&self, output: &Matrix<bf16>) -> Result<()> {
        let Self { device, config, layer, saved, .. } = *self;
        let [qkv, out, gate_up, down] = self.projections();

        device.normalise(&saved.normed, saved.normed.copy.as_ref(), &saved.input, &layer.attention_norm)?;
        if let (Some(norm), Some(rope)) = (&layer.head_norm, self.rope) {
            self.project(&saved.raw_qkv, &qkv.forward()?, qkv, Epilogue::Store)?;
            device.normalise_heads(&saved.qkv, &saved.raw_qkv, norm, rope)?;
        } else {
            self.project(&saved.qkv, &qkv.forward()?, qkv, self.rope.map_or(Epilogue::Store, Epilogue::Rope))?;
        }
        device.attend(&self.attention())?;

        let add = |skip| saved.carry.as_ref().map_or(Epilogue::Add(skip), |carry| Epilogue::AddCarrying(skip, carry));
        let mut skip = if self.is(Block::PostNorm) { &saved.normed.values } else { &saved.input };
        if let Some(picked) = &saved.picked {
            device.gather(&picked.skip, skip, &self.packing.picks, false)?;
            device.gather(&picked.attended, &saved.attended, &self.packing.picks, false)?;
            skip = &picked.skip;
        }
        out.x.quantise(device)?;
        if !self.is(Block::Parallel) {
            self.project(&saved.middle, &out.forward()?, out, add(skip))?;
            skip = if self.is(Block::PostNorm) { &saved.mlp_normed.values } else { &saved.middle };
        }

        if let Some(x) = self.mlp_norm_input() {
            device.normalise(&saved.mlp_normed, saved.mlp_normed.copy.as_ref(), x, &layer.mlp_norm)?;
        }
        let activate = Epilogue::Activate(config.activation, saved.gate_up.as_ref());
        self.project(&saved.inner, &gate_up.forward()?, gate_up, activate)?;
        saved.inner.quantise(device)?;
        if self.is(Block::Parallel) {
            self.project(output, &down.forward()?.plus(out.forward()?), out, add(skip))
        } else {
            self.project(output, &down.forward()?, down, add(skip))
        }
    }

    /// Adds to the adapters' gradients. Without a `d_input`, it stops as soon as the last adapter has its share.
    pub fn backward(&self, d_output: &Operand, d_input: Option<&Operand>, d: &Gradients) -> Result<()> {
        let Self { device, config, layer, saved, .. } = *self;
        let [qkv, out, gate_up, down] = self.projections();
        let needs_qkv = d_input.is_some() || qkv.lora.is_some();
        let needs_middle = d_input.is_some() || !self.is(Block::Parallel) && (needs_qkv || out.lora.is_some());
        // Post-norm skips rejoin above a norm, and the others below it.
        let rejoin =
            |skip| if self.is(Block::PostNorm) { (Epilogue::Add(skip), None) } else { (Epilogue::Store, Some(skip)) };
        let [d_gate_up, d_middle] = [&d.gate_up, &d.middle].map(|all| all.first(d_output.rows()));
        let d_mlp_normed = d.normed.slice(0..d_output.rows());

        let (to_inner, mut to_normed, mut d_skip) = (down.backward(d_output)?, Sum::default(), d_output);
        if needs_middle || gate_up.lora.is_some() {
            let input = saved.gate_up.as_ref().expect("the forward pass kept its activations");
            if let Some(copy) = &d_gate_up.copy {
                let (activation, d_output, keep) =
                    (config.activation, &d.inner.slice(0..input.rows()), gate_up.lora.is_some());
                self.project_back(d_output, &to_inner, Epilogue::Store)?;
                device.quantise_gradient(
                    copy,
                    &ActivationGradient { activation, input, d_output, d_input: &d_gate_up, keep },
                )?;
            } else {
                self.project_back(&d_gate_up, &to_inner, Epilogue::ActivateBackward(config.activation, input))?;
            }
            to_normed = gate_up.backward(&d_gate_up)?;
        }
        if let Some(x) = self.mlp_norm_input().filter(|_| needs_middle) {
            let (above, below) = rejoin(&d_output.values);
            self.project_back(&d_mlp_normed, &std::mem::take(&mut to_normed), above)?;
            device.normalise_backward(&d_middle, d_middle.copy.as_ref(), &d_mlp_normed, x, below, &layer.mlp_norm)?;
            d_skip = &d_middle;
        }

        let to_attended = out.backward(if self.is(Block::Parallel) { d_output } else { d_skip })?;
        if !needs_qkv {
            return Ok(());
        }
        let mut d_skip = &d_skip.values;
        if saved.picked.is_some() {
            self.project_back(&d.picked_attended, &to_attended, Epilogue::Store)?;
            for (all, picked) in [(&d.attended, &d.picked_attended), (&d.spread_skip, d_skip)] {
                device.zero(all)?;
                device.scatter(all, picked, &self.packing.picks)?;
            }
            d_skip = &d.spread_skip;
        } else {
            self.project_back(&d.attended, &to_attended, Epilogue::Store)?;
        }
        device.attend_backward(&self.attention(), &d.qkv, &d.attended, &d.deltas, self.rope)?;
        if let (Some(norm), Some(rope)) = (&layer.head_norm, self.rope) {
            device.normalise_heads_backward(&d.qkv, &saved.raw_qkv, norm, rope)?;
        }
        let to_normed = to_normed.plus(qkv.backward(&d.qkv)?);

        let Some(d_input) = d_input else { return Ok(()) };
        d.qkv.quantise(device)?;
        let (above, below) = rejoin(d_skip);
        self.project_back(&d.normed, &to_normed, above)?;
        device.normalise_backward(d_input, d_input.copy.as_ref(), &d.normed, &saved.input, below, &layer.attention_norm)
    }

    fn is(&self, block: Block) -> bool {
        self.config.block == block
    }

    /// What the MLP's norm reads, or nothing where the MLP shares attention's normed input.
    fn mlp_norm_input(&self) -> Option<&Matrix<bf16>> {
        if self.is(Block::Parallel) {
            self.saved.picked.as_ref().map(|picked| &picked.skip)
        } else {
            Some(&self.saved.middle)
        }
    }

    fn projections(&self) -> [Applied<'_>; 4] {
        let saved = self.saved;
        let attended = saved.picked.as_ref().map_or(&saved.attended, |picked| &picked.attended);
        let mlp_normed = if self.mlp_norm_input().is_some() { &saved.mlp_normed } else { &saved.normed };
        std::array::from_fn(|i| Applied {
            device: self.device,
            linear: &self.layer.linears[i],
            lora: self.loras.and_then(|loras| loras[i].as_ref()),
            x: [&saved.normed, attended, mlp_normed, &saved.inner][i],
            narrow: &saved.narrow[i],
        })
    }

    fn attention(&self) -> Attention<'_> {
        Attention {
            qkv: &self.saved.qkv,
            out: &self.saved.attended,
            log_sums: &self.saved.log_sums,
            spans: &self.packing.spans,
            head: self.config.head,
            causal: !self.config.is_encoder(),
            window: self.kind.window,
        }
    }

    fn project(&self, out: &Matrix<bf16>, sum: &Sum, biased: Applied, epilogue: Epilogue) -> Result<()> {
        sum.write(self.device, out, Direction::Forward, biased.linear.bias.as_ref(), epilogue)
    }

    fn project_back(&self, out: &Matrix<bf16>, sum: &Sum, epilogue: Epilogue) -> Result<()> {
        sum.write(self.device, out, Direction::Backward, None, epilogue)
    }
}
