//! Uploads: storing a user's folder for workloads to start in, and sending it to their nodes.

use allot_bus_schemas::{
    Answer, EntityType, ReadUpload, Refusal, UploadPart, limits::UPLOAD_PART_BYTES,
};
use allot_domain::{ClusterId, ProjectId, State, access::Sender, workloads::check_upload};

use super::{Sources, agents::about_to_start, as_of};

impl Sources {
    pub(super) async fn store_upload(
        &self,
        state: &State,
        cluster: ClusterId,
        upload: &UploadPart,
    ) -> Result<Answer, Refusal> {
        check_upload(&upload.sha256, upload.part.saturating_add(1))?;
        if upload.data.len() > UPLOAD_PART_BYTES {
            return Err(
                Refusal::too_large("a part is over 512 KiB; send more of them").within("data")
            );
        }
        let project = ProjectId(state.find(EntityType::Project, cluster.0, &upload.project)?);
        self.uploads.store(project, &upload.sha256, upload.part, upload.data.clone()).await?;
        Ok(as_of(&state.head))
    }

    pub(super) async fn read_upload(
        &self,
        state: &State,
        sender: &Sender,
        read: ReadUpload,
    ) -> Result<Answer, Refusal> {
        let run = read.run.unwrap_or_default();
        let workload = about_to_start(state, sender, run)?;
        let upload = workload.spec_of(run.index).and_then(|spec| spec.upload.as_ref());
        let upload = upload.ok_or_else(|| Refusal::not_found("that pod has no upload"))?;
        let data = self.uploads.read(workload.project(), &upload.sha256, read.part).await?;
        Ok(Answer {
            upload: Some(UploadPart { part: read.part, data, ..UploadPart::default() }),
            ..as_of(&state.head)
        })
    }
}
