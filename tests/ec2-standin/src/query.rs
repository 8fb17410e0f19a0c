//! EC2's Query protocol: numbered form fields in, XML out.

use std::collections::BTreeMap;
use std::fmt::Display;

use axum::http::StatusCode;
use wildmatch::WildMatch;

pub type Tags = BTreeMap<String, String>;
pub type Answer = Result<String, Fault>;

#[derive(Clone, Debug, PartialEq)]
pub struct Query(pub BTreeMap<String, String>);

pub struct Fault {
    status: StatusCode,
    code: String,
    message: String,
}

impl Fault {
    pub fn new(code: &str, message: impl Display) -> Self {
        let status = match code {
            "RequestLimitExceeded" => StatusCode::SERVICE_UNAVAILABLE,
            "InternalError" | "InsufficientInstanceCapacity" => StatusCode::INTERNAL_SERVER_ERROR,
            "UnauthorizedOperation" => StatusCode::FORBIDDEN,
            _ => StatusCode::BAD_REQUEST,
        };
        Self { status, code: code.to_owned(), message: format!("{message:#}") }
    }

    pub fn internal(error: impl Display) -> Self {
        Self::new("InternalError", error)
    }

    pub fn into_response(self) -> (StatusCode, String) {
        let error = element("Error", text("Code", self.code) + &text("Message", self.message));
        (
            self.status,
            element("Response", element("Errors", error) + &text("RequestID", "stand-in")),
        )
    }
}

impl Query {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    pub fn required(&self, key: &str) -> Result<&str, Fault> {
        self.get(key).ok_or_else(|| {
            Fault::new("MissingParameter", format!("The request must contain the parameter {key}"))
        })
    }

    pub fn number(&self, key: &str) -> Result<usize, Fault> {
        self.required(key)?
            .parse()
            .map_err(|_| Fault::new("InvalidParameterValue", format!("{key} is not a number")))
    }

    /// `NAME.1`, `NAME.2` and so on.
    pub fn list(&self, name: &str) -> Vec<&str> {
        (1..).map_while(|number| self.get(&format!("{name}.{number}"))).collect()
    }

    /// `NAME.1.*`, `NAME.2.*` and so on, each without its prefix.
    pub fn structures(&self, name: &str) -> Vec<Self> {
        let structure = |number| {
            let prefix = format!("{name}.{number}.");
            let fields: BTreeMap<_, _> = self
                .0
                .iter()
                .filter_map(|(key, value)| {
                    Some((key.strip_prefix(&prefix)?.to_owned(), value.clone()))
                })
                .collect();
            (!fields.is_empty()).then_some(Self(fields))
        };
        (1..).map_while(structure).collect()
    }

    pub fn tags_for(&self, kind: &str) -> Result<Tags, Fault> {
        let specifications = self.structures("TagSpecification");
        let tags = specifications
            .iter()
            .filter(|it| it.get("ResourceType") == Some(kind))
            .flat_map(|it| it.structures("Tag"));
        let tags: Tags = tags
            .map(|tag| {
                (tag.get("Key").unwrap_or("").to_owned(), tag.get("Value").unwrap_or("").to_owned())
            })
            .collect();
        match tags.len() <= 50
            && tags.iter().all(|(key, value)| key.len() <= 128 && value.len() <= 256)
        {
            true => Ok(tags),
            false => Err(Fault::new("InvalidParameterValue", "The tags are too many or too long")),
        }
    }

    /// Whether a thing passes every filter. A filter that is not among `fields` is an error.
    pub fn admits(&self, tags: &Tags, fields: &[(&str, &str)]) -> Result<bool, Fault> {
        let mut admitted = true;
        for filter in self.structures("Filter") {
            let (name, values) = (filter.required("Name")?, filter.list("Value"));
            let found = match (
                name.strip_prefix("tag:"),
                fields.iter().find(|(field, _)| *field == name),
            ) {
                _ if values.len() > 200 => {
                    return Err(Fault::new("FilterLimitExceeded", "A filter may have 200 values"));
                }
                (Some(key), _) => tags.get(key).map(String::as_str),
                (None, Some((_, value))) => Some(*value),
                (None, None) => {
                    return Err(Fault::new(
                        "InvalidParameterValue",
                        format!("The filter '{name}' is invalid"),
                    ));
                }
            };
            admitted &= found.is_some_and(|found| {
                values.iter().any(|value| WildMatch::new(value).matches(found))
            });
        }
        Ok(admitted)
    }
}

pub fn element(name: &str, inner: String) -> String {
    format!("<{name}>{inner}</{name}>")
}

pub fn text(name: &str, value: impl Display) -> String {
    element(name, value.to_string().replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"))
}

pub fn set(name: &str, items: impl IntoIterator<Item = String>) -> String {
    element(name, items.into_iter().map(|item| element("item", item)).collect())
}

pub fn tag_set(tags: &Tags) -> String {
    set("tagSet", tags.iter().map(|(key, value)| text("key", key) + &text("value", value)))
}

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}-0{:016x}", fastrand::u64(..))
}
