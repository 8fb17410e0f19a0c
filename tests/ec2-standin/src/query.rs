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

    pub fn unless(holds: bool, code: &str, message: impl Display) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self::new(code, message)) }
    }

    pub fn code(&self) -> &str {
        &self.code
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

    pub fn tags(&self) -> Tags {
        let pair =
            |tag: &Self| ["Key", "Value"].map(|part| tag.get(part).unwrap_or("").to_owned()).into();
        self.structures("Tag").iter().map(pair).collect()
    }

    pub fn tags_for(&self, kind: &str) -> Result<Tags, Fault> {
        let specifications = self.structures("TagSpecification");
        check_tags(
            specifications
                .iter()
                .filter(|it| it.get("ResourceType") == Some(kind))
                .flat_map(Self::tags)
                .collect(),
        )
    }

    pub fn filters(&self) -> Result<Filters, Fault> {
        let read = |filter: &Self| {
            Ok((
                filter.required("Name")?.to_owned(),
                filter.list("Value").into_iter().map(WildMatch::new).collect(),
            ))
        };
        let filters: Vec<(_, Vec<_>)> =
            self.structures("Filter").iter().map(read).collect::<Result<_, _>>()?;
        let fits = filters.len() <= 50
            && filters.iter().map(|(_, values)| values.len()).sum::<usize>() <= 200;
        Fault::unless(fits, "FilterLimitExceeded", "A call may have 50 filters and 200 values")
            .map(|()| Filters(filters))
    }

    /// The part of a listing that the call asks for. Only its items are written out.
    pub fn page<F: FnOnce() -> String>(
        &self,
        name: &str,
        page_size: usize,
        items: impl ExactSizeIterator<Item = F>,
    ) -> Answer {
        let number = |key, default| self.get(key).map_or(Ok(default), |_| self.number(key));
        Fault::unless(
            (5..=1000).contains(&number("MaxResults", 5)?),
            "InvalidParameterValue",
            "MaxResults must be from 5 to 1000",
        )?;
        let first = number("NextToken", 0)?;
        let end = first + number("MaxResults", page_size)?.min(page_size);
        let next = if end < items.len() { text("nextToken", end) } else { String::new() };
        Ok(set(name, items.take(end).skip(first).map(|item| item())) + &next)
    }
}

pub struct Filters(Vec<(String, Vec<WildMatch>)>);

impl Filters {
    /// Whether a thing passes them all. A field may come several times, and a filter that has none is an error.
    pub fn admit(&self, tags: &Tags, fields: &[(&str, &str)]) -> Result<bool, Fault> {
        let mut admitted = true;
        for (name, values) in &self.0 {
            let mut found: Vec<_> =
                fields.iter().filter(|(field, _)| field == name).map(|(_, value)| *value).collect();
            match name.strip_prefix("tag:") {
                Some(key) => found.extend(tags.get(key).map(String::as_str)),
                None => Fault::unless(
                    !found.is_empty(),
                    "InvalidParameterValue",
                    format!("The filter '{name}' is invalid"),
                )?,
            }
            admitted &= found.iter().any(|found| values.iter().any(|value| value.matches(found)));
        }
        Ok(admitted)
    }
}

pub fn check_tags(tags: Tags) -> Result<Tags, Fault> {
    let fits = tags.len() <= 50
        && tags
            .iter()
            .all(|(key, value)| key.chars().count() <= 128 && value.chars().count() <= 256);
    Fault::unless(fits, "TagLimitExceeded", "The tags are too many or too long").map(|()| tags)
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
