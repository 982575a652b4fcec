//! The built-in suites, and where the hub keeps their sets.

use clap::ValueEnum;

/// In the order of the paper's table.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Suite {
    /// NanoBEIR's 13 tasks, translated into ten Indic languages
    BharatNanobeir,
    /// Passage retrieval on IndicSQuAD's test questions, in ten languages
    IndicPassages,
    /// 13 small English tasks
    Nanobeir,
}

pub struct Language {
    pub code: &'static str,
    /// Its folder in IndicSQuAD.
    pub folder: &'static str,
    pub native: &'static str,
}

pub const LANGUAGES: [Language; 10] = [
    Language { code: "bn", folder: "Bengali", native: "বাংলা" },
    Language { code: "gu", folder: "Gujarati", native: "ગુજરાતી" },
    Language { code: "hi", folder: "Hindi", native: "हिन्दी" },
    Language { code: "kn", folder: "Kannada", native: "ಕನ್ನಡ" },
    Language { code: "ml", folder: "Malayalam", native: "മലയാളം" },
    Language { code: "mr", folder: "Marathi", native: "मराठी" },
    Language { code: "or", folder: "Oriya", native: "ଓଡ଼ିଆ" },
    Language { code: "pa", folder: "Punjabi", native: "ਪੰਜਾਬੀ" },
    Language { code: "ta", folder: "Tamil", native: "தமிழ்" },
    Language { code: "te", folder: "Telugu", native: "తెలుగు" },
];

impl Suite {
    pub fn named(name: &str) -> Option<Self> {
        Self::from_str(name, false).ok()
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::BharatNanobeir => "Bharat-NanoBEIR",
            Self::IndicPassages => "Indic passages",
            Self::Nanobeir => "NanoBEIR",
        }
    }
}
