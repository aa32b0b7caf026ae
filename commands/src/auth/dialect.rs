//! Choosing the scopes and parameters that make an identity provider send groups and a refresh
//! token.
//!
//! Providers differ, so the choice depends on the provider's discovery document.

use std::collections::BTreeMap;

use allot_bus_schemas::IdentityProviderSettings;

const OFFLINE_ACCESS: &str = "offline_access";

/// Okta and Dex send groups only for this scope.
const GROUPS: &str = "groups";

pub struct Dialect {
    /// `None` if the provider does not list its scopes.
    pub supported_scopes: Option<Vec<String>>,
    pub is_entra: bool,
}

impl Dialect {
    fn supports(&self, scope: &str) -> Option<bool> {
        self.supported_scopes
            .as_ref()
            .map(|scopes| scopes.iter().any(|supported| supported == scope))
    }

    /// Returns the scopes to request. A provider may refuse a request for a scope that it does not
    /// have, as Google does.
    pub fn scopes(&self, settings: &IdentityProviderSettings) -> Vec<String> {
        if !settings.scopes.is_empty() {
            return settings.scopes.clone();
        }
        let mut scopes = vec!["email", "profile"];
        if self.supports(OFFLINE_ACCESS) != Some(false) {
            scopes.push(OFFLINE_ACCESS);
        }
        if self.supports(GROUPS) == Some(true) {
            scopes.push(GROUPS);
        }
        scopes.into_iter().map(str::to_owned).collect()
    }

    pub fn parameters(&self, settings: &IdentityProviderSettings) -> BTreeMap<String, String> {
        let mut parameters = BTreeMap::new();
        let lacks_offline_scope = self.supports(OFFLINE_ACCESS) == Some(false);
        if lacks_offline_scope {
            // This is how Google is asked for a refresh token. Others must ignore a parameter that
            // they do not know.
            parameters.insert("access_type".into(), "offline".into());
        }
        // By the standard, a provider gives a refresh token only after a consent prompt. Entra ID
        // needs none, and with one it would reject every user who may not consent for themselves.
        let wants_refresh_token = lacks_offline_scope
            || self.scopes(settings).iter().any(|scope| scope == OFFLINE_ACCESS);
        if wants_refresh_token && !self.is_entra {
            parameters.insert("prompt".into(), "consent".into());
        }
        parameters.extend(settings.parameters.clone());
        parameters.retain(|_, value| !value.is_empty());
        parameters
    }
}
