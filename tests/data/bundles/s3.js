import { GetObjectCommand, ListObjectsV2Command, PutObjectCommand, S3Client } from "@aws-sdk/client-s3";

export async function run({ url }) {
  const credentials = { accessKeyId: "mock-id", secretAccessKey: "mock-secret" };
  const client = new S3Client({ endpoint: url, region: "eu-west-1", forcePathStyle: true, credentials });
  const location = { Bucket: "reports", Key: "day 1.csv" };
  const { ETag: etag } = await client.send(new PutObjectCommand({ ...location, Body: "né,12" }));
  const object = await client.send(new GetObjectCommand(location));
  const { Contents: objects } = await client.send(new ListObjectsV2Command({ Bucket: "reports" }));
  const errorName = await client.send(new GetObjectCommand({ ...location, Key: "missing" })).catch((error) => error.name);
  return { etag, text: await object.Body.transformToString(), keys: objects.map(({ Key }) => Key), errorName };
}
