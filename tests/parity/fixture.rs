//! One family's tiny model, the triplets, and what PyTorch made of them.

use kern_train::backend::{Device, Machine};
use kern_train::data::{self, Triplet};
use kern_train::hub::{Kind, Repo};
use kern_train::model::tensors::Tensors;
use kern_train::model::{Adapter, Encoder, Precision, Pretrained, Role, Tokenizer, read_json};
use kern_train::progress::Progress;
use kern_train::recipe::Stage;
use kern_train::train::{Batch, Trainer};
use serde_json::Value;

use crate::common::error;

const FIXTURES: &str = "tests/fixtures";
const BATCH: usize = 6;

/// Our error against f32 may be this many times PyTorch's own in bf16.
const ALLOWANCE: f64 = 1.5;

pub struct Fixture {
    folder: String,
    pub device: Device,
    pub model: Pretrained,
    pub rows: Vec<Triplet>,
    pub reference: Tensors,
    pub settings: Value,
    pub precision: Precision,
}

impl Fixture {
    pub fn open(family: &str, device: Device) -> Self {
        let folder = format!("{FIXTURES}/{family}");
        let settings = read_json(format!("{folder}/reference.json").as_ref()).unwrap();
        let mut model = Pretrained::open(&format!("{folder}/model"), None).unwrap();
        if !model.config.is_encoder() {
            model.reading.max_tokens = settings["max_tokens"].as_u64().unwrap() as usize;
        }
        let source = format!("{FIXTURES}/triplets.jsonl").parse().unwrap();
        let rows =
            data::load(&[source], &data::Options { seed: 0, negatives: 1, holdout: 0.0 }).unwrap().remove(0).rows;
        let reference = Tensors::open(format!("{folder}/reference.safetensors").as_ref()).unwrap();
        Self { folder, device, model, rows, reference, settings, precision: Precision::Bf16 }
    }

    /// Changes to the references of the Matryoshka loss, which `tests/make_matryoshka_fixture.py` makes.
    pub fn with_matryoshka(mut self) -> Self {
        let stem = self.folder.replace(FIXTURES, &format!("{FIXTURES}/matryoshka"));
        self.settings = read_json(format!("{stem}.json").as_ref()).unwrap();
        self.reference = Tensors::open(format!("{stem}.safetensors").as_ref()).unwrap();
        self
    }

    pub fn adapter(&self, name: &str) -> Adapter {
        let repo = Repo::open(Kind::Model, &format!("{}/{name}", self.folder), None).unwrap();
        Adapter::from_peft(&repo, &self.model.config).unwrap()
    }

    pub fn stage(&self, adapter: &Adapter) -> Stage {
        Stage {
            batch: BATCH,
            targets: adapter.targets(),
            rank: adapter.rank,
            alpha: Some(adapter.alpha.into()),
            precision: self.precision,
            matryoshka: serde_json::from_value(self.settings["widths"].clone()).unwrap_or_default(),
            ..Stage::default()
        }
    }

    pub fn trainer(&self, adapter: &Adapter, budget: usize) -> Trainer {
        Trainer::new(&Machine::alone(self.device.clone(), Some(budget)), &self.model, &self.stage(adapter), adapter)
            .unwrap()
    }

    pub fn batch(&self, rows: &[Triplet]) -> Batch {
        Batch::new(&Tokenizer::new(&self.model).unwrap(), &rows.iter().collect::<Vec<_>>()).unwrap()
    }

    pub fn batches(&self) -> Vec<Batch> {
        self.rows.chunks(BATCH).map(|rows| self.batch(rows)).collect()
    }

    /// The queries, then the positives, then the negatives.
    pub fn vectors(&self, model: &Pretrained) -> Vec<f32> {
        let mut encoder = Encoder::load(&Machine::alone(self.device.clone(), Some(64 << 20)), model).unwrap();
        let queries: Vec<&str> = self.rows.iter().map(|row| &*row.query).collect();
        let passages = self.rows.iter().map(|row| &row.positive).chain(self.rows.iter().map(|row| &row.negatives[0]));
        let documents: Vec<&str> = passages.map(|passage| &*passage.text).collect();
        let encode =
            |(texts, role): (Vec<&str>, Role)| encoder.encode(&texts, role, &mut Progress::new("", 0)).unwrap();
        [(queries, Role::Query), (documents, Role::Document)].map(encode).concat()
    }

    pub fn check(&self, name: &str, actual: &[f32]) {
        self.check_error(name, error(actual, &self.reference.by_name[name].to_vec()));
    }

    pub fn check_error(&self, name: &str, ours: f64) {
        let ratio = ours / self.settings["bf16_error"][name].as_f64().unwrap();
        if std::env::var_os("KERN_TEST_ERRORS").is_some() {
            println!("{} {name}: {ours:.4}, {ratio:.2} times PyTorch's", self.folder);
        }
        assert!(ratio <= ALLOWANCE, "{name} is off by {ours}, which is {ratio} times PyTorch's bf16 error");
    }
}
