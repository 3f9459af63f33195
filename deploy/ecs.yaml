AWSTemplateFormatVersion: "2010-09-09"
Description: Records one Kinesis stream to S3 with kinesis-vcr on ECS Fargate, and raises an alarm when the archive lags.

Parameters:
  StreamName:
    Type: String
    Description: The stream to record, in this account and region.
    AllowedPattern: "[A-Za-z0-9_.-]{1,128}"
  BucketName:
    Type: String
    Description: The archive's bucket, which must exist.
    AllowedPattern: "[a-z0-9.-]{3,63}"
  Prefix:
    Type: String
    Default: ""
    Description: The archive's prefix in the bucket, such as kinesis/
    AllowedPattern: "([A-Za-z0-9_.=-]+/)*"
    ConstraintDescription: must be empty, or end with a slash
  ImageRepository:
    Type: String
    Default: kinesis-vcr
    Description: The ECR repository, in this account and region, with the image of deploy/Dockerfile.
  ImageTag:
    Type: String
  Architecture:
    Type: String
    Default: X86_64
    AllowedValues: [X86_64, ARM64]
    Description: The image's CPU architecture.
  VpcId:
    Type: AWS::EC2::VPC::Id
  SubnetIds:
    Type: List<AWS::EC2::Subnet::Id>
    Description: They must reach Kinesis, S3, ECR and CloudWatch Logs, and for the kcl engine DynamoDB and CloudWatch.
  AssignPublicIp:
    Type: String
    Default: DISABLED
    AllowedValues: [DISABLED, ENABLED]
    Description: ENABLED for public subnets. Nothing can connect to a task either way.
  Engine:
    Type: String
    Default: kcl
    AllowedValues: [kcl, direct]
    Description: kcl shares the shards among tasks through DynamoDB. direct is one task, without Java or DynamoDB.
  Format:
    Type: String
    Default: base64
    AllowedValues: [base64, parquet]
  Recorders:
    Type: Number
    Default: 1
    MinValue: 0
    Description: How many tasks share the shards.
  Cpu:
    Type: String
    Default: "1024"
    AllowedValues: ["512", "1024", "2048", "4096", "8192"]
  Memory:
    Type: String
    Default: "3072"
    Description: In MiB, a size that Fargate offers with Cpu.
  From:
    Type: String
    Default: trim-horizon
    Description: Where a new recording begins (trim-horizon, latest or a time).
  Retrieval:
    Type: String
    Default: polling
    AllowedValues: [polling, fanout]
  Sse:
    Type: String
    Default: ""
    AllowedValues: ["", AES256, "aws:kms", "aws:kms:dsse"]
    Description: The server-side encryption to request, if the bucket policy requires that header.
  SseKmsKeyId:
    Type: String
    Default: ""
    Description: The KMS key to request for each write. List its ARN in KeyArns too.
  RequestPayer:
    Type: String
    Default: ""
    AllowedValues: ["", requester]
    Description: requester for a Requester Pays bucket.
  CompactionSchedule:
    Type: String
    Default: ""
    AllowedPattern: "((rate|cron)\\(.+\\))?"
    Description: When to run compact, such as rate(1 hour). Empty for never.
  KeyArns:
    Type: CommaDelimitedList
    Default: ""
    Description: The customer managed KMS keys of the stream and the bucket, if they have any.
  MaxLagSeconds:
    Type: Number
    Default: 600
    MinValue: 120
    Description: The lag that raises the alarm when it lasts for ten minutes.
  AlarmTopicArn:
    Type: String
    Description: The SNS topic that is notified when the alarm is raised and cleared.
    AllowedPattern: "arn:[a-z-]+:sns:.+"

Rules:
  DirectEngineIsOneTask:
    RuleCondition: !Equals [!Ref Engine, direct]
    Assertions:
      - Assert: !Contains [["0", "1"], !Ref Recorders]
        AssertDescription: The direct engine does not share shards, so Recorders must be 0 or 1.

Conditions:
  UsesKcl: !Equals [!Ref Engine, kcl]
  UsesCompaction: !Not [!Equals [!Ref CompactionSchedule, ""]]
  UsesFanOut: !Equals [!Ref Retrieval, fanout]
  HasKeys: !Not [!Equals [!Join ["", !Ref KeyArns], ""]]

Resources:
  Logs:
    Type: AWS::Logs::LogGroup
    Properties:
      RetentionInDays: 30

  # deploy/iam/record.json or record-direct.json, which cover `status` too. This role cannot delete an object.
  TaskRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: ecs-tasks.amazonaws.com}
            Action: sts:AssumeRole
            Condition:
              StringEquals: {"aws:SourceAccount": !Ref AWS::AccountId}
      Policies:
        - PolicyName: record-direct
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [kinesis:DescribeStreamSummary, kinesis:ListShards, kinesis:GetShardIterator, kinesis:GetRecords]
                Resource:
                  - !Sub arn:${AWS::Partition}:kinesis:${AWS::Region}:${AWS::AccountId}:stream/${StreamName}
              - Effect: Allow
                Action: [s3:ListBucket]
                Resource:
                  - !Sub arn:${AWS::Partition}:s3:::${BucketName}
              - Effect: Allow
                Action: [s3:GetObject, s3:PutObject]
                Resource:
                  - !Sub arn:${AWS::Partition}:s3:::${BucketName}/${Prefix}${StreamName}/*
        - !If
          - UsesKcl
          - PolicyName: kcl
            PolicyDocument:
              Version: "2012-10-17"
              Statement:
                - Effect: Allow
                  Action:
                    - dynamodb:CreateTable
                    - dynamodb:DescribeTable
                    - dynamodb:Scan
                    - dynamodb:GetItem
                    - dynamodb:PutItem
                    - dynamodb:UpdateItem
                    - dynamodb:DeleteItem
                  Resource:
                    - !Sub arn:${AWS::Partition}:dynamodb:${AWS::Region}:${AWS::AccountId}:table/kinesis-recorder-${StreamName}
                    - !Sub arn:${AWS::Partition}:dynamodb:${AWS::Region}:${AWS::AccountId}:table/kinesis-recorder-${StreamName}-CoordinatorState
                    - !Sub arn:${AWS::Partition}:dynamodb:${AWS::Region}:${AWS::AccountId}:table/kinesis-recorder-${StreamName}-WorkerMetricStats
                - Effect: Allow
                  Action: [dynamodb:UpdateTable]
                  Resource:
                    - !Sub arn:${AWS::Partition}:dynamodb:${AWS::Region}:${AWS::AccountId}:table/kinesis-recorder-${StreamName}
                - Effect: Allow
                  Action: [dynamodb:Query]
                  Resource:
                    - !Sub arn:${AWS::Partition}:dynamodb:${AWS::Region}:${AWS::AccountId}:table/kinesis-recorder-${StreamName}/index/LeaseOwnerToLeaseKeyIndex
                - Effect: Allow
                  Action: [cloudwatch:PutMetricData]
                  Resource: ["*"]
                  Condition:
                    StringEquals: {"cloudwatch:namespace": !Sub "kinesis-recorder-${StreamName}"}
          - !Ref AWS::NoValue
        - !If
          - UsesFanOut
          - PolicyName: record-fanout
            PolicyDocument:
              Version: "2012-10-17"
              Statement:
                - Effect: Allow
                  Action: [kinesis:RegisterStreamConsumer]
                  Resource:
                    - !Sub arn:${AWS::Partition}:kinesis:${AWS::Region}:${AWS::AccountId}:stream/${StreamName}
                - Effect: Allow
                  Action: [kinesis:DescribeStreamConsumer, kinesis:SubscribeToShard]
                  Resource:
                    - !Sub arn:${AWS::Partition}:kinesis:${AWS::Region}:${AWS::AccountId}:stream/${StreamName}
                    # A consumer that is described by name is authorized without its creation time.
                    - !Sub arn:${AWS::Partition}:kinesis:${AWS::Region}:${AWS::AccountId}:stream/${StreamName}/consumer/kinesis-recorder-${StreamName}
                    - !Sub arn:${AWS::Partition}:kinesis:${AWS::Region}:${AWS::AccountId}:stream/${StreamName}/consumer/kinesis-recorder-${StreamName}:*
          - !Ref AWS::NoValue
        - !If
          - HasKeys
          - PolicyName: keys
            PolicyDocument:
              Version: "2012-10-17"
              Statement:
                - Effect: Allow
                  Action: [kms:Decrypt, kms:GenerateDataKey]
                  Resource: !Ref KeyArns
          - !Ref AWS::NoValue

  # The permissions that ECS needs to start a task.
  ExecutionRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: ecs-tasks.amazonaws.com}
            Action: sts:AssumeRole
      Policies:
        - PolicyName: start
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [ecr:GetAuthorizationToken]
                Resource: ["*"]
              - Effect: Allow
                Action: [ecr:BatchCheckLayerAvailability, ecr:BatchGetImage, ecr:GetDownloadUrlForLayer]
                Resource:
                  - !Sub arn:${AWS::Partition}:ecr:${AWS::Region}:${AWS::AccountId}:repository/${ImageRepository}
              - Effect: Allow
                Action: [logs:CreateLogStream, logs:PutLogEvents]
                Resource: [!GetAtt Logs.Arn]

  Task:
    Type: AWS::ECS::TaskDefinition
    Properties:
      RequiresCompatibilities: [FARGATE]
      NetworkMode: awsvpc
      RuntimePlatform: {OperatingSystemFamily: LINUX, CpuArchitecture: !Ref Architecture}
      Cpu: !Ref Cpu
      Memory: !Ref Memory
      TaskRoleArn: !GetAtt TaskRole.Arn
      ExecutionRoleArn: !GetAtt ExecutionRole.Arn
      Volumes:
        - Name: tmp
      ContainerDefinitions:
        - Name: record
          Image: !Sub ${AWS::AccountId}.dkr.ecr.${AWS::Region}.${AWS::URLSuffix}/${ImageRepository}:${ImageTag}
          Command: [record]
          Environment:
            - {Name: VCR_SOURCE_STREAM_NAME, Value: !Ref StreamName}
            - {Name: VCR_ARCHIVE, Value: !Sub "s3://${BucketName}/${Prefix}"}
            - {Name: VCR_SSE, Value: !Ref Sse}
            - {Name: VCR_SSE_KMS_KEY_ID, Value: !Ref SseKmsKeyId}
            - {Name: VCR_REQUEST_PAYER, Value: !Ref RequestPayer}
            - {Name: VCR_ENGINE, Value: !Ref Engine}
            - {Name: VCR_FORMAT, Value: !Ref Format}
            - {Name: VCR_FROM, Value: !Ref From}
            - {Name: VCR_RETRIEVAL, Value: !Ref Retrieval}
            - {Name: VCR_METRICS_LISTEN, Value: "9464"}
          # Fargate's maximum, which is longer than the final flush.
          StopTimeout: 120
          # Inside the same task the recorder keeps its worker ID, and so its leases.
          RestartPolicy: {Enabled: true, RestartAttemptPeriod: 60}
          HealthCheck:
            Command: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/healthz')"]
            StartPeriod: 300
            Interval: 30
            Timeout: 10
            Retries: 10
          ReadonlyRootFilesystem: true
          MountPoints:
            - {SourceVolume: tmp, ContainerPath: /tmp}
          LinuxParameters:
            Capabilities: {Drop: [ALL]}
          LogConfiguration:
            LogDriver: awslogs
            Options: {awslogs-group: !Ref Logs, awslogs-region: !Ref AWS::Region, awslogs-stream-prefix: vcr}
        # Measures lag from outside the recorder, so it also detects a shard that no task records.
        - Name: status
          Image: !Sub ${AWS::AccountId}.dkr.ecr.${AWS::Region}.${AWS::URLSuffix}/${ImageRepository}:${ImageTag}
          Essential: false
          EntryPoint: [tini, -g, --, sh, -c]
          Command: ["while true; do kinesis-vcr status --verbose >/dev/null; sleep 120; done"]
          Environment:
            - {Name: VCR_SOURCE_STREAM_NAME, Value: !Ref StreamName}
            - {Name: VCR_ARCHIVE, Value: !Sub "s3://${BucketName}/${Prefix}"}
            - {Name: VCR_REQUEST_PAYER, Value: !Ref RequestPayer}
            - {Name: VCR_ENGINE, Value: !Ref Engine}
          RestartPolicy: {Enabled: true, RestartAttemptPeriod: 60}
          ReadonlyRootFilesystem: true
          LinuxParameters:
            Capabilities: {Drop: [ALL]}
          LogConfiguration:
            LogDriver: awslogs
            Options: {awslogs-group: !Ref Logs, awslogs-region: !Ref AWS::Region, awslogs-stream-prefix: vcr}

  Cluster:
    Type: AWS::ECS::Cluster

  SecurityGroup:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: kinesis-vcr calls AWS over HTTPS, and accepts no connection
      VpcId: !Ref VpcId
      SecurityGroupEgress:
        - {IpProtocol: tcp, FromPort: 443, ToPort: 443, CidrIp: 0.0.0.0/0}

  Service:
    Type: AWS::ECS::Service
    Properties:
      Cluster: !Ref Cluster
      TaskDefinition: !Ref Task
      LaunchType: FARGATE
      DesiredCount: !Ref Recorders
      # The new task starts before the old one stops. Two direct recorders only write overlapping chunks.
      DeploymentConfiguration:
        MinimumHealthyPercent: 100
        MaximumPercent: 200
        DeploymentCircuitBreaker: {Enable: true, Rollback: true}
      NetworkConfiguration:
        AwsvpcConfiguration:
          Subnets: !Ref SubnetIds
          SecurityGroups: [!Ref SecurityGroup]
          AssignPublicIp: !Ref AssignPublicIp

  # deploy/iam/compact.json. Only this role can delete an object.
  CompactionRole:
    Type: AWS::IAM::Role
    Condition: UsesCompaction
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: ecs-tasks.amazonaws.com}
            Action: sts:AssumeRole
            Condition:
              StringEquals: {"aws:SourceAccount": !Ref AWS::AccountId}
      Policies:
        - PolicyName: compact
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [s3:ListBucket]
                Resource:
                  - !Sub arn:${AWS::Partition}:s3:::${BucketName}
              - Effect: Allow
                Action: [s3:GetObject, s3:PutObject, s3:DeleteObject]
                Resource:
                  - !Sub arn:${AWS::Partition}:s3:::${BucketName}/${Prefix}${StreamName}/*
        - !If
          - HasKeys
          - PolicyName: keys
            PolicyDocument:
              Version: "2012-10-17"
              Statement:
                - Effect: Allow
                  Action: [kms:Decrypt, kms:GenerateDataKey]
                  Resource: !Ref KeyArns
          - !Ref AWS::NoValue

  CompactionTask:
    Type: AWS::ECS::TaskDefinition
    Condition: UsesCompaction
    Properties:
      RequiresCompatibilities: [FARGATE]
      NetworkMode: awsvpc
      RuntimePlatform: {OperatingSystemFamily: LINUX, CpuArchitecture: !Ref Architecture}
      # Each worker process takes a core and up to 1 GB.
      Cpu: "2048"
      Memory: "4096"
      TaskRoleArn: !GetAtt CompactionRole.Arn
      ExecutionRoleArn: !GetAtt ExecutionRole.Arn
      Volumes:
        - Name: tmp
      ContainerDefinitions:
        - Name: compact
          Image: !Sub ${AWS::AccountId}.dkr.ecr.${AWS::Region}.${AWS::URLSuffix}/${ImageRepository}:${ImageTag}
          Command: [compact, --workers, "2"]
          Environment:
            - {Name: VCR_SOURCE_STREAM_NAME, Value: !Ref StreamName}
            - {Name: VCR_ARCHIVE, Value: !Sub "s3://${BucketName}/${Prefix}"}
            - {Name: VCR_SSE, Value: !Ref Sse}
            - {Name: VCR_SSE_KMS_KEY_ID, Value: !Ref SseKmsKeyId}
            - {Name: VCR_REQUEST_PAYER, Value: !Ref RequestPayer}
          ReadonlyRootFilesystem: true
          MountPoints:
            - {SourceVolume: tmp, ContainerPath: /tmp}
          LinuxParameters:
            Capabilities: {Drop: [ALL]}
          LogConfiguration:
            LogDriver: awslogs
            Options: {awslogs-group: !Ref Logs, awslogs-region: !Ref AWS::Region, awslogs-stream-prefix: vcr}

  SchedulerRole:
    Type: AWS::IAM::Role
    Condition: UsesCompaction
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: scheduler.amazonaws.com}
            Action: sts:AssumeRole
            Condition:
              StringEquals: {"aws:SourceAccount": !Ref AWS::AccountId}
      Policies:
        - PolicyName: run-compaction
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [ecs:RunTask]
                Resource: [!Ref CompactionTask]
                Condition:
                  ArnEquals: {"ecs:cluster": !GetAtt Cluster.Arn}
              - Effect: Allow
                Action: [iam:PassRole]
                Resource: [!GetAtt CompactionRole.Arn, !GetAtt ExecutionRole.Arn]
                Condition:
                  StringEquals: {"iam:PassedToService": ecs-tasks.amazonaws.com}

  Schedule:
    Type: AWS::Scheduler::Schedule
    Condition: UsesCompaction
    Properties:
      ScheduleExpression: !Ref CompactionSchedule
      FlexibleTimeWindow: {Mode: "OFF"}
      Target:
        Arn: !GetAtt Cluster.Arn
        RoleArn: !GetAtt SchedulerRole.Arn
        EcsParameters:
          TaskDefinitionArn: !Ref CompactionTask
          LaunchType: FARGATE
          NetworkConfiguration:
            AwsvpcConfiguration:
              Subnets: !Ref SubnetIds
              SecurityGroups: [!Ref SecurityGroup]
              AssignPublicIp: !Ref AssignPublicIp

  LagMetric:
    Type: AWS::Logs::MetricFilter
    Properties:
      LogGroupName: !Ref Logs
      FilterPattern: '{ $.event = "status" }'
      MetricTransformations:
        - MetricNamespace: !Sub kinesis-vcr/${AWS::StackName}
          MetricName: LagSeconds
          MetricValue: $.lag_seconds
          Unit: Seconds

  LagAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: !Sub >-
        The archive of ${StreamName} lags, or no recorder reports. Records are lost once the lag reaches the stream's
        retention period. See: kinesis-vcr status --source-stream ${StreamName} --archive s3://${BucketName}/${Prefix}
      Namespace: !Sub kinesis-vcr/${AWS::StackName}
      MetricName: LagSeconds
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 2
      ComparisonOperator: GreaterThanThreshold
      Threshold: !Ref MaxLagSeconds
      # A task that is down logs nothing.
      TreatMissingData: breaching
      AlarmActions: [!Ref AlarmTopicArn]
      OKActions: [!Ref AlarmTopicArn]
    DependsOn: Service

Outputs:
  Archive:
    Value: !Sub s3://${BucketName}/${Prefix}
  LogGroup:
    Value: !Ref Logs
  TaskRoleArn:
    Description: For the policy of a bucket or key in another account.
    Value: !GetAtt TaskRole.Arn
