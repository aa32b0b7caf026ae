//! Reading a user out of the claims that an identity provider gave.

use allot_bus_schemas::{Claims, IdentityProviderSettings};
use serde_json::{Map, Value};

/// The user's address, and the rest. The error says what is wrong with them.
pub fn read(settings: &IdentityProviderSettings, all: &Map<String, Value>) -> Result<(String, Claims), String> {
    let names = settings.claims.clone().unwrap_or_default();
    // The second default of each is Run:ai's, so that a provider which was set up for it needs no change.
    let claim = |stated: &str, defaults: [&str; 2]| match stated {
        "" => defaults.into_iter().find_map(|name| find(all, name)),
        name => find(all, name),
    };
    let text = |stated, defaults| claim(stated, defaults).and_then(Value::as_str).unwrap_or_default().to_owned();
    let ids = |stated, defaults: [&str; 2]| {
        let id = |value: &Value| scalar(value).and_then(|text| text.parse().ok());
        let ids = claim(stated, defaults).into_iter().flat_map(items).map(id).collect::<Option<Vec<u32>>>();
        ids.ok_or_else(|| format!("its claim for {} is not a whole number", defaults[0]))
    };

    let email = text(&names.email, ["email"; 2]);
    if email.is_empty() {
        return Err("it gave no e-mail address; an administrator can check its scopes and claims".into());
    }
    let unverified = all.get("email_verified").and_then(scalar).is_some_and(|verified| verified == "false");
    if unverified && all.get("email").and_then(Value::as_str) == Some(&email) {
        return Err(format!("it has not verified {email:.254}; verify that address there"));
    }
    let claims = Claims {
        user_id: 0,
        issuer: settings.issuer.clone(),
        subject: text("sub", ["sub"; 2]),
        groups: claim(&names.groups, ["groups", "GROUPS"]).into_iter().flat_map(items).filter_map(scalar).collect(),
        first_name: text(&names.first_name, ["given_name", "firstName"]),
        last_name: text(&names.last_name, ["family_name", "lastName"]),
        uid: ids(&names.uid, ["uidNumber", "UID"])?.first().copied(),
        gid: ids(&names.gid, ["gidNumber", "GID"])?.first().copied(),
        supplemental_groups: ids(&names.supplemental_groups, ["supplementalGroups", "SUPPLEMENTARYGROUPS"])?,
    };
    Ok((email, claims))
}

fn find<'a>(all: &'a Map<String, Value>, name: &str) -> Option<&'a Value> {
    let nested = || name.split_once('.').and_then(|(outer, inner)| find(all.get(outer)?.as_object()?, inner));
    all.get(name).or_else(nested).filter(|value| !value.is_null())
}

/// Providers give a list, one value alone, or an object whose values are the list.
fn items(value: &Value) -> Vec<&Value> {
    match value {
        Value::Array(items) => items.iter().collect(),
        Value::Object(entries) => entries.values().collect(),
        one => vec![one],
    }
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read_with(names: Value, claims: Value) -> Result<(String, Claims), String> {
        read(&serde_json::from_value(json!({"claims": names})).unwrap(), claims.as_object().unwrap())
    }

    #[test]
    fn claims_are_read_in_each_shape_that_providers_give() {
        let given = json!({"email": "a@b", "GROUPS": {"1": "x"}, "UID": "5", "gidNumber": [6], "SUPPLEMENTARYGROUPS": [7, "8"]});
        let (_, claims) = read_with(json!({}), given).unwrap();
        assert_eq!((claims.groups, claims.uid, claims.gid), (vec!["x".to_owned()], Some(5), Some(6)));
        assert_eq!(claims.supplemental_groups, [7, 8]);

        let names = json!({"email": "https://x.example/mail", "groups": "realm.roles"});
        let (email, claims) =
            read_with(names, json!({"https://x.example/mail": "c@d", "realm": {"roles": "y"}})).unwrap();
        assert_eq!((email.as_str(), claims.groups), ("c@d", vec!["y".to_owned()]));
    }

    #[test]
    fn a_missing_or_unverified_address_and_a_malformed_id_are_refused() {
        for (claims, cause) in [
            (json!({}), "no e-mail"),
            (json!({"email": "a@b", "email_verified": false}), "not verified"),
            (json!({"email": "a@b", "email_verified": "false"}), "not verified"),
            (json!({"email": "a@b", "UID": -1}), "whole number"),
        ] {
            assert!(read_with(json!({}), claims).unwrap_err().contains(cause), "{cause}");
        }
    }
}
