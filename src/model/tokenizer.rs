//! Texts to token ids, as `tokenizer.json` says, with the model's prompts and length limit.

use anyhow::{Result, anyhow, ensure};
use rayon::prelude::*;
use tokenizers::TruncationParams;
use tokenizers::processors::template::TemplateProcessing;

use super::pretrained::Pretrained;
use super::reading::{Reading, Role};
use crate::error::problem;

/// One text's ids. Never empty.
pub type Tokens = Vec<u32>;

/// How a text fits the length limit.
pub struct Extent {
    /// Of the whole text, without the prompt and special tokens.
    pub tokens: usize,
    /// The byte at which it is cut, if it is.
    pub cut_at: Option<usize>,
}

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    reading: Reading,
    vocabulary: usize,
    /// The special tokens that go before and after every text.
    frame: [Tokens; 2],
    /// Stands for a text that has no tokens at all.
    filler: u32,
}

fn untokenizable(error: tokenizers::Error) -> anyhow::Error {
    anyhow!("cannot tokenize a text: {error}")
}

impl Tokenizer {
    pub fn new(model: &Pretrained) -> Result<Self> {
        let (path, reading) = (model.tokenizer.display(), model.reading.clone());
        let damaged = |error| problem(format!("{path}: {error}"), "the file is cut off or damaged: fetch it again");
        let mut inner = tokenizers::Tokenizer::from_file(&model.tokenizer).map_err(damaged)?;
        inner.with_padding(None).with_truncation(None::<TruncationParams>).map_err(damaged)?;

        let probe = inner.encode("a", true).map_err(damaged)?;
        let (ids, added) = (probe.get_ids(), probe.get_special_tokens_mask());
        let before = added.iter().take_while(|&&added| added == 1).count();
        let after = added[before..].iter().rev().take_while(|&&added| added == 1).count();
        let mut frame = [ids[..before].to_vec(), ids[ids.len() - after..].to_vec()];
        let eos = model.eos(|token| inner.token_to_id(token)).filter(|&id| inner.id_to_token(id).is_some());
        // A tokenizer that already ends each text with a special token needs no second one.
        if reading.append_eos && frame[1].is_empty() {
            frame[1].push(eos.ok_or_else(|| problem("the model names no EOS token", "set append_eos = false"))?);
        }

        let tokenizer = Self { inner, reading, vocabulary: model.config.vocabulary, frame, filler: eos.unwrap_or(0) };
        let (limit, most) = (tokenizer.reading.max_tokens, model.config.max_tokens);
        let fix = format!("pass --max-tokens {most} or less");
        ensure!(limit <= most, problem(format!("the model has positions for {most} tokens, not {limit}"), fix));
        for role in [Role::Query, Role::Document] {
            let prompt = tokenizer.plain(tokenizer.reading.prompt(role).trim_end())?;
            let taken = prompt.len() + tokenizer.frame.concat().len();
            let cause =
                format!("a limit of {limit} tokens leaves none for the text after the prompt and special tokens");
            ensure!(taken < limit, problem(cause, format!("pass --max-tokens {} or more", taken + 1)));
        }
        Ok(tokenizer)
    }

    fn plain(&self, text: &str) -> Result<Tokens> {
        Ok(self.inner.encode_fast(text, false).map_err(untokenizable)?.get_ids().to_vec())
    }

    pub fn max_tokens(&self) -> usize {
        self.reading.max_tokens
    }

    /// The tokens that the prompt and the text can take.
    fn room(&self) -> usize {
        self.reading.max_tokens - self.frame[0].len() - self.frame[1].len()
    }

    fn prompted(&self, text: &str, role: Role) -> String {
        let text = format!("{}{}", self.reading.prompt(role), text.trim());
        if self.reading.lower_case { text.to_lowercase() } else { text }
    }

    /// What `encode` does to a trimmed text.
    pub fn extent(&self, text: &str, role: Role) -> Result<Extent> {
        let encoding = self.inner.encode(self.prompted(text, role), false).map_err(untokenizable)?;
        let (spans, prompt) = (encoding.get_offsets(), self.reading.prompt(role).len());
        let cut_at = spans.get(self.room()).map(|(start, _)| start.saturating_sub(prompt));
        Ok(Extent { tokens: spans.iter().filter(|(start, end)| *end > prompt || *start >= prompt).count(), cut_at })
    }

    /// A long text loses its end, and never its special tokens.
    pub fn encode(&self, text: &str, role: Role) -> Result<Tokens> {
        let mut ids = self.plain(&self.prompted(text, role))?;
        let [before, after] = &self.frame;
        ids.truncate(self.room());
        let ids = [&before[..], &ids, after].concat();
        if let Some(id) = ids.iter().find(|&&id| id as usize >= self.vocabulary) {
            let cause = format!("the tokenizer gives id {id}, but the model has {} embeddings", self.vocabulary);
            return Err(problem(cause, "use the tokenizer.json that was saved with these weights"));
        }
        Ok(if ids.is_empty() { vec![self.filler] } else { ids })
    }

    pub fn encode_all(&self, texts: &[&str], role: Role) -> Result<Vec<Tokens>> {
        texts.par_iter().map(|text| self.encode(text, role)).collect()
    }

    /// A `tokenizer.json` that gives these ids, an appended EOS included, and a token to pad batches with.
    pub fn export(&self) -> Result<(String, String)> {
        let mut inner = self.inner.clone();
        let name = |id: u32| self.inner.id_to_token(id).unwrap_or_default();
        if self.reading.append_eos {
            let [before, after] = self.frame.each_ref().map(|ids| ids.iter().map(|&id| name(id)));
            let pieces: Vec<String> = before.chain(["$A".into()]).chain(after).collect();
            let special: Vec<(String, u32)> = self.frame.concat().into_iter().map(|id| (name(id), id)).collect();
            let mut template = TemplateProcessing::builder();
            inner.with_post_processor(Some(
                template.try_single(pieces).map_err(|error| anyhow!(error))?.special_tokens(special).build()?,
            ));
        }
        Ok((inner.to_string(false).map_err(|error| anyhow!(error))?, name(self.filler)))
    }
}
