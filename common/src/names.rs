//! Names that are checked when they are read, so that none can become a path or an option.

/// Gives a type with `FromStr` and `Display` that same form in files, messages and schemas.
#[macro_export]
macro_rules! serde_as_text {
    ($type:ident) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                String::deserialize(input)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl schemars::JsonSchema for $type {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn inline_schema() -> bool {
                true
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({ "type": "string" })
            }
        }

        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(self, f)
            }
        }
    };
}

/// Declares a string type whose `check` tidies or refuses the text.
#[macro_export]
macro_rules! checked_text {
    ($(#[$doc:meta])* $type:ident, $check:expr) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $type(std::sync::Arc<str>);

        impl $type {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl std::str::FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let check: fn(&str) -> Result<std::borrow::Cow<'_, str>, String> = $check;
                check(text).map(|text| Self(text.into()))
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&self.0)
            }
        }

        $crate::serde_as_text!($type);
    };
}

/// Accepts up to `longest` letters, digits and `extra` characters, the first being no punctuation.
pub fn word<'a>(
    text: &'a str,
    what: &str,
    extra: &str,
    longest: usize,
) -> Result<std::borrow::Cow<'a, str>, String> {
    let plain = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let allowed = |c: char| plain(c) || extra.contains(c);
    if text.starts_with(plain) && text.chars().all(allowed) && text.len() <= longest {
        return Ok(text.into());
    }
    let shown: String = text.chars().take(longest + 1).collect();
    Err(format!(
        "{shown:?} is not a valid {what}: use 1 to {longest} ASCII letters, digits and _{extra}, \
         starting with a letter or digit"
    ))
}

checked_text!(NodeId, |text| word(text, "node ID", "-.", 128));
checked_text!(
    /// A provider's name for a machine.
    InstanceId,
    |text| word(text, "instance ID", "-", 64)
);
checked_text!(JobId, |text| word(text, "job ID", "-", 64));
checked_text!(
    /// The name of a user, group, package, service or the like.
    Name,
    |text| word(text, "name", "-.+:@", 200)
);

impl JobId {
    /// Starts with the time, so that IDs sort by age.
    pub fn generate() -> Self {
        let time = humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string();
        let digits: String = time.chars().filter(char::is_ascii_digit).collect();
        Self(format!("{digits}-{}", &crate::Hash::random().short()[..8]).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_cannot_be_a_path_an_option_or_an_escape_code() {
        for bad in ["", "..", "../etc", "a/b", "-rf", ".hidden", "a b", "a\n", "\x1b[2J", "é"] {
            assert!(bad.parse::<NodeId>().is_err(), "{bad:?}");
            assert!(bad.parse::<Name>().is_err(), "{bad:?}");
        }
        assert!("a".repeat(129).parse::<NodeId>().is_err());
        assert_eq!("web-01.example".parse::<NodeId>().unwrap().as_str(), "web-01.example");
    }
}
