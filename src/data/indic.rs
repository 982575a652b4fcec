//! The paper's ten languages, and where the hub keeps IndicSQuAD.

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

pub const INDIC_SQUAD: &str = "l3cube-pune/indic-squad";
