//! Tokens and labels, for machines that Saltern did not make.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use saltern_common::{Hash, NodeId};
use saltern_compile::target::Target;

use super::Master;
use super::downloads::find_minion;
use super::operator::Caller;
use crate::control::{Invitation, JoinToken, Labels, Usage};

impl Master {
    pub(super) fn create_token(
        &self,
        revision: Hash,
        mut token: JoinToken,
        architecture: &str,
        caller: &Caller,
    ) -> Result<Invitation> {
        let revision = self.revision(revision)?;
        let (cluster, listening) =
            (revision.project.cluster(), self.listening.get().context("no master is running")?);
        let own = Some(listening.address)
            .filter(|address| !address.ip().is_unspecified())
            .map(|address| address.to_string());
        let address = cluster.master.address.as_ref().map(ToString::to_string).or(own);
        let address = address.ok_or_else(|| {
            Usage("say what minions should dial: saltern set master.address=HOST:PORT".to_owned())
        })?;
        let minion = find_minion(cluster, architecture)
            .and_then(|file| self.publish_minion(cluster, &file, &address));

        let secret = Hash::random().to_string();
        (token.name, token.operator) = (Hash::of(&secret).short(), caller.name.clone());
        self.store.add_token(&secret, &token)?;
        tracing::info!("{} made the token {}", caller.name, token.name);
        let exact_id = Some(&token.id)
            .filter(|id| id.parse::<NodeId>().is_ok())
            .map(|id| format!(" --id {id}"))
            .unwrap_or_default();
        let options = format!(
            "--master {} --master-fingerprint {}{exact_id}",
            shlex::try_quote(&address)?,
            self.authority.fingerprint
        );
        let command = match &minion {
            Ok(minion) => format!(
                "m=/usr/bin/.saltern-minion.new && curl -fsSLo $m {} && echo \"{}  $m\" | sha256sum --check --quiet \
                 && chmod 700 $m && SALTERN_TOKEN={secret} $m --install {options} && rm $m",
                shlex::try_quote(&minion.url)?,
                minion.sha256
            ),
            Err(_) => format!("SALTERN_TOKEN={secret} saltern-minion --install {options}"),
        };
        Ok(Invitation {
            token: secret,
            details: token,
            command,
            not_fetched: minion.err().map(|why| format!("{why:#}")),
        })
    }

    pub(super) fn revoke_token(&self, name: &str) -> Result<()> {
        ensure!(
            self.store.tokens()?.iter().any(|token| token.name == name),
            Usage(format!("there is no token {name}; `saltern token list` shows them"))
        );
        self.store.delete_token(name)
    }

    pub(super) async fn label(
        &self,
        target: &Target,
        set: &Labels,
        remove: &[String],
    ) -> Result<BTreeMap<NodeId, Labels>> {
        let fleet = self.fleet(self.latest_revision()?.as_deref())?;
        let selection = self.select(target, &fleet).await?;
        selection.ensure_all_known()?;
        let relabel = |member: &saltern_compile::Member| {
            let mut labels = member.labels.clone();
            labels.retain(|key, _| !remove.contains(key));
            labels.extend(set.clone());
            (member.id.clone(), labels)
        };
        let labels =
            selection.nodes.iter().filter_map(|node| fleet.member(node)).map(relabel).collect();
        self.store.set_labels(&labels)?;
        Ok(labels)
    }
}
