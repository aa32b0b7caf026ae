//! Reading a user out of the claims that an identity provider gave.

use allot_bus_schemas::{Claims, GroupsClaim, IdentityProviderSettings};
use allot_domain::access::sign_in::Address;
use serde_json::{Map, Value};

use super::sso::Statement;

/// Returns the user's e-mail address and other claims, or says what is wrong with them.
pub fn read(
    settings: &IdentityProviderSettings,
    statement: &Statement,
) -> Result<(Address, Claims), String> {
    let all = &statement.claims;
    let names = settings.claims.clone().unwrap_or_default();
    // Each claim has two default names. The second is Run:ai's, so that a provider that was set up
    // for Run:ai needs no change.
    let claim = |specified: &str, defaults: [&str; 2]| match specified {
        "" => defaults.into_iter().find_map(|name| find(all, name)),
        name => find(all, name),
    };
    let text = |specified, defaults| {
        claim(specified, defaults).and_then(Value::as_str).unwrap_or_default().to_owned()
    };
    let ids = |specified, defaults: [&str; 2]| {
        let id = |value: &Value| scalar(value).and_then(|text| text.parse().ok());
        let ids = claim(specified, defaults)
            .into_iter()
            .flat_map(items)
            .map(id)
            .collect::<Option<Vec<u32>>>();
        ids.ok_or_else(|| format!("its claim for {} is not a whole number", defaults[0]))
    };

    // Keycloak puts its roles only in the access token.
    let groups = claim(&names.groups, ["groups", "GROUPS"])
        .or_else(|| find(&statement.access_claims, &names.groups));
    let groups_claim = match groups {
        Some(_) => GroupsClaim::Unspecified,
        // Entra ID sends one of these instead for a user who is in over 200 groups.
        None if find(all, "_claim_names.groups").or(find(all, "hasgroups")).is_some() => {
            GroupsClaim::Overflowed
        }
        None => GroupsClaim::Missing,
    };
    let claims = Claims {
        user_id: 0,
        issuer: settings.issuer.clone(),
        subject: text("sub", ["sub"; 2]),
        groups: groups.into_iter().flat_map(items).filter_map(scalar).collect(),
        groups_claim: groups_claim.into(),
        first_name: text(&names.first_name, ["given_name", "firstName"]),
        last_name: text(&names.last_name, ["family_name", "lastName"]),
        uid: ids(&names.uid, ["uidNumber", "UID"])?.first().copied(),
        gid: ids(&names.gid, ["gidNumber", "GID"])?.first().copied(),
        supplemental_groups: ids(
            &names.supplemental_groups,
            ["supplementalGroups", "SUPPLEMENTARYGROUPS"],
        )?,
    };
    Ok((address(settings, statement)?, claims))
}

fn address(settings: &IdentityProviderSettings, statement: &Statement) -> Result<Address, String> {
    let all = &statement.claims;
    let text = |name: &str| {
        find(all, name).and_then(Value::as_str).filter(|text| !text.is_empty()).map(str::to_owned)
    };
    let no_address =
        || "it gave no e-mail address; an administrator can check its scopes and claims".to_owned();
    // Entra ID has no `email_verified`. Its optional claim says that the owner of the address's
    // domain is verified.
    let verdict =
        ["email_verified", "xms_edov"].into_iter().find_map(|name| scalar(find(all, name)?));
    let is_verified = verdict.map(|verdict| verdict.eq_ignore_ascii_case("true") || verdict == "1");

    let custom_email_claim = settings
        .claims
        .as_ref()
        .map(|names| names.email.as_str())
        .filter(|name| !["", "email"].contains(name));
    let email = text(custom_email_claim.unwrap_or("email"));
    let is_marked_unverified = is_verified == Some(false) && email == text("email");
    if settings.trust_unverified_email
        || is_verified == Some(true)
        || (custom_email_claim.is_some() && !is_marked_unverified)
    {
        return Ok(Address { verified: Some(email.ok_or_else(no_address)?), unverified: None });
    }
    // An Entra ID member signs in with a name that only the tenant's administrators assign, in a
    // domain that they have verified. A guest's name comes from elsewhere.
    let is_guest = text("idp").is_some_and(|home| Some(home) != text("iss"));
    let principal =
        text("preferred_username").filter(|name| name.contains('@') && !name.contains("#EXT#"));
    let verified = if statement.is_from_entra && !is_guest && custom_email_claim.is_none() {
        principal
    } else {
        None
    };
    match (verified, email) {
        (None, None) => Err(no_address()),
        (None, Some(email)) if is_marked_unverified => {
            Err(format!("it has not verified {email:.254}; verify that address there"))
        }
        (verified, email) => Ok(Address { verified, unverified: email }),
    }
}

/// Looks a claim up by its whole name, and then as a dotted path into nested objects.
fn find<'a>(all: &'a Map<String, Value>, name: &str) -> Option<&'a Value> {
    let nested = || {
        name.split_once('.').and_then(|(outer, inner)| find(all.get(outer)?.as_object()?, inner))
    };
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

    fn read_with(names: Value, claims: Value) -> Result<(Address, Claims), String> {
        let statement =
            Statement { claims: claims.as_object().unwrap().clone(), ..Statement::default() };
        read(&serde_json::from_value(json!({"claims": names})).unwrap(), &statement)
    }

    #[test]
    fn claims_are_read_in_each_shape_that_providers_give() {
        let given = json!({
            "email": "a@b", "GROUPS": {"1": "x"},
            "UID": "5", "gidNumber": [6], "SUPPLEMENTARYGROUPS": [7, "8"],
        });
        let (_, claims) = read_with(json!({}), given).unwrap();
        assert_eq!(
            (claims.groups, claims.uid, claims.gid),
            (vec!["x".to_owned()], Some(5), Some(6))
        );
        assert_eq!(claims.supplemental_groups, [7, 8]);

        let names = json!({"email": "https://x.example/mail", "groups": "realm.roles"});
        let (address, claims) =
            read_with(names, json!({"https://x.example/mail": "c@d", "realm": {"roles": "y"}}))
                .unwrap();
        assert_eq!(
            (address.verified.as_deref(), claims.groups),
            (Some("c@d"), vec!["y".to_owned()])
        );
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
